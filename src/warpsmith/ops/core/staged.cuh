// The kernels for lines that registers serve badly: those that are short, start between 16-byte
// boundaries, or are too long for a cluster.
//
//   staged           what `resident` does if it both reduces and applies; else `reduce` or `apply`
//   staged_together  reduces and maps lines that fill the shared memory of many blocks
#ifndef WARPSMITH_STAGED_CUH
#define WARPSMITH_STAGED_CUH

#include "line_sums.cuh"
#include "staged_tile.cuh"

// Leaves the sum over a line's members in each of them. The whole block calls it.
template <class Tile, class State>
__device__ State sum_line(State state, const StagedShape& shape) {
  if (Tile::members() == 1) return state;
  State states[] = {state};
  sum_members<true, Tile>(
      states, reinterpret_cast<State*>(ptx::shared_memory<char>() + int(shape.states_start)));
  __syncthreads();
  return states[0];
}

template <class Op, bool kRows, int kLength, bool kLayered, bool kReduces, bool kApplies>
__global__ void __launch_bounds__(512, 3)
    staged(const LineTensors<Op> tensors, const StagedShape shape) {
  using Tile = StagedTile<Op, kRows, kLength, kLayered>;
  // What a reduction read last is still in L2, so mapping starts there.
  const u32 block = kReduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const u32 inner = block % u32(shape.boxes[kInner]), rest = block / u32(shape.boxes[kInner]);
  const u32 split = rest % u32(shape.splits), outer = rest / u32(shape.splits);
  u32 along = split * u32(shape.tiles);

  typename Op::State state;
  if constexpr (!kApplies && !kLength) {  // With several tiles, each slot has one line at most.
    const u32 last = min(along + u32(shape.tiles), u32(shape.boxes[kAlong])) - 1;
    NO_UNROLL for (; along < last; ++along) {
      const Tile tile(tensors, shape, inner, along, outer);
      tile.load();
      if (Tile::slot() < tile.lines()) tile.add_to(state, Tile::slot());
      __syncthreads();
    }
  }

  const Tile tile(tensors, shape, inner, along, outer);
  const auto factor_of = [&](int line) {
    typename Op::Factor factor = {};
    if constexpr (!kReduces) {
      const Places at = tile.at(line);
      if (line < tile.lines()) factor = Op::factor(tensors, at.line, at.grad);
    }
    return factor;
  };
  auto next_factor = factor_of(Tile::slot());  // It arrives with the tile.
  tile.load();
  const int end = tile.lines() + (kLength ? 0 : Tile::slot());  // All threads take part in sums.
  _Pragma("unroll (kLength ? 2 : 1)") for (int line = Tile::slot(); line < end;
                                           line += Tile::slots()) {
    const bool live = kLength || line < tile.lines();
    const Places at = tile.at(line);
    if constexpr (kReduces) {
      if (live) tile.add_to(state, line);
      const auto sum = sum_line<Tile>(state, shape);
      state = {};
      if (!live) continue;
      if constexpr (kApplies) {
        tile.apply(Op::result(sum, shape.scalars), line);
      } else if (Tile::member() == 0 && (kLength || shape.splits == 1)) {
        Op::results(tensors)[at.line] = Op::result(sum, shape.scalars);
      } else if (Tile::member() == 0) {
        partial_states(tensors, shape.lines)[split * shape.lines + at.line] = sum;
      }
    } else {
      const auto factor = next_factor;
      next_factor = factor_of(line + Tile::slots());
      if (live) tile.apply(factor, line);
    }
  }
  if constexpr (kApplies) tile.store();
}

// The workspace of `staged_together` starts with a counter for each crew, in a line of its own.
constexpr int kCounterBytes = 128;
constexpr u32 kRoundNanoseconds = 15'000;  // roughly, to fill and empty all shared memory

template <class Op>
__global__ void clear_counters(const LineTensors<Op> tensors, const StagedShape) {
  *reinterpret_cast<u32*>(tensors.workspace + blockIdx.x * kCounterBytes) = 0;
}

// A crew of `splits` blocks takes one panel of whole lines after another, a tile for each block
// and a line for each slot. The blocks wait for each other's sums, so all must run at once.
template <class Op, bool kRows>
__global__ void __launch_bounds__(512, 2)
    staged_together(const LineTensors<Op> tensors, const StagedShape shape) {
  using Tile = StagedTile<Op, kRows>;
  using State = typename Op::State;
  const u32 splits = shape.splits, crews = gridDim.x / splits;
  const u32 crew = blockIdx.x % crews, split = blockIdx.x / crews;
  const u32 across = shape.boxes[kInner], panels = across * u32(shape.boxes[kOuter]);
  const auto tile_of = [&](u32 panel) {
    return Tile(tensors, shape, panel % across, split, panel / across);
  };
  u32* const counter = reinterpret_cast<u32*>(tensors.workspace + crew * kCounterBytes);
  const bool leads = threadIdx.x == 0 && threadIdx.y == 0;
  const int line = Tile::slot();

  // Crews that start in turn leave the memory work while one of them computes.
  __nanosleep(kRoundNanoseconds * crew / crews);
  NO_UNROLL for (u32 panel = crew, round = 1; panel < panels; panel += crews, ++round) {
    const Tile tile = tile_of(panel);
    const bool live = line < tile.lines();
    tile.load();
    State own, total;
    if (live) tile.add_to(own, line);
    own = sum_line<Tile>(own, shape);

    // Rounds take turns with two boards: a block is never two rounds ahead of another.
    State* const board = reinterpret_cast<State*>(tensors.workspace + crews * kCounterBytes) +
                         (2 * crew + round % 2) * splits * Tile::slots() + line;
    if (Tile::member() == 0) board[split * Tile::slots()] = own;
    __syncthreads();
    if (leads) ptx::count_in(counter);
    if (crews <= 2 && panel + crews < panels) tile_of(panel + crews).prefetch();
    if (leads) ptx::await_count(counter, round * splits);
    __syncthreads();
    _Pragma("unroll 8") for (u32 from = Tile::member(); live && from < splits;
                             from += Tile::members()) {
      total = total + board[from * Tile::slots()];
    }
    total = sum_line<Tile>(total, shape);

    if (live) tile.apply(Op::result(total, shape.scalars), line);
    tile.store();
    __syncthreads();
  }
}

#endif
