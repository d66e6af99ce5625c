// The kernel for lines that registers serve badly: those that are short, or start between 16-byte
// boundaries. It does what `resident` does if it both reduces and applies; else `reduce` or
// `apply`.
#pragma once

#include "../block_reduce.cuh"
#include "../results.cuh"
#include "tile.cuh"

// Leaves the sum over a line's threads in the first of them, or in all. The whole block calls it.
// The states go `start` bytes into shared memory, behind the tile.
template <bool kForAll, class Tile, class State>
__device__ State sum_line(State state, int start) {
  static_assert(sizeof(State) <= STATE_BYTES, "Op::State is larger than the plan's state_bytes");
  if (Tile::line_threads() == 1) return state;
  State* const shared = reinterpret_cast<State*>(ptx::shared_memory<char>() + start);
  if constexpr (Tile::kRows) {
    state = sum_row(state, shared);
  } else {
    state = sum_tree(state, shared, Tile::line_thread(), Tile::line_threads(), Tile::block_lines());
    if constexpr (kForAll) {
      if (Tile::line_thread() == 0) shared[Tile::block_line()] = state;
      __syncthreads();
      state = shared[Tile::block_line()];
    }
  }
  __syncthreads();
  return state;
}

// Under launch bounds the compiler aims at 32 registers, and pays with a tenth more instructions.
template <class Op, bool kRows, int kLength, bool kLayered, bool kReduces, bool kApplies>
__global__ void __maxnreg__(48) staged(const LineTensors<Op> tensors, const StagedShape<Op> shape) {
  using Tile = StagedTile<Op, kRows, kLength, kLayered>;
  // What a reduction read last is still in L2, so mapping starts there.
  const u32 block = kReduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const u32 inner = block % u32(shape.boxes[kInner]), rest = block / u32(shape.boxes[kInner]);
  const u32 split = rest % u32(shape.splits), outer = rest / u32(shape.splits);
  u32 along = split * u32(shape.tiles);

  Either<kReduces, typename Op::State, Int<0>> state = {};
  if constexpr (!kApplies && !kLength) {  // With several tiles, each thread has one line at most.
    ptx::launch_dependents();
    const u32 last = min(along + u32(shape.tiles), u32(shape.boxes[kAlong])) - 1;
    NO_UNROLL for (; along < last; ++along) {
      const Tile tile(tensors, shape, inner, along, outer);
      tile.start_loading();
      tile.await_load();
      if (Tile::block_line() < tile.lines()) tile.add_to(state, Tile::block_line());
      __syncthreads();
    }
  }

  const Tile tile(tensors, shape, inner, along, outer);
  const auto fetch_factor = [&](int line) {
    typename Op::Factor factor = {};
    if constexpr (!kReduces) {
      if (line < tile.lines()) factor = factor_of(tile.line_at(line));
    }
    return factor;
  };
  tile.start_loading();
  if constexpr (!kReduces) ptx::await_prior_grid();
  auto next_factor = fetch_factor(Tile::block_line());  // It arrives with the tile.
  tile.await_load();
  const int end =
      tile.lines() + (kLength ? 0 : Tile::block_line());  // All threads take part in sums.
  constexpr int kLinesAtOnce = kLength && kLength <= Tile::kBatch ? 2 : 1;
  _Pragma("unroll kLinesAtOnce") for (int line = Tile::block_line(); line < end;
                                      line += Tile::block_lines()) {
    const bool live = kLength || line < tile.lines();
    if constexpr (kReduces) {
      if (live) tile.add_to(state, line);
      const auto sum = sum_line<kApplies, Tile>(state, shape.states_start);
      state = {};
      if (!live) continue;
      if constexpr (kApplies) {
        const Line<Op> whole = tile.line_at(line);
        const typename Op::Factor factor[] = {Op::finish(sum, whole)};
        if (Tile::line_thread() == 0) write_results(whole, factor);
        tile.apply(factor[0], line);
      } else if (Tile::line_thread() == 0 && (kLength || shape.splits == 1)) {
        conclude(tile.line_at(line), sum);
      } else if (Tile::line_thread() == 0) {
        partial_states(tensors, shape.lines)[split * shape.lines + tile.line_at(line).number] = sum;
      }
    } else {
      const auto factor = next_factor;
      next_factor = fetch_factor(line + Tile::block_lines());
      if (live) tile.apply(factor, line);
    }
  }
  if constexpr (kApplies) tile.store();
}
