// The kernels that hold their elements in registers.
//
//   resident   reduces and maps a line that fits in the registers of a block or a cluster
//   reduce     streams through a line of any length, and leaves its result or a partial state
//   apply      maps a line with what is known about it
#pragma once

#include "../block_reduce.cuh"
#include "tile.cuh"

// Leaves the sum of one state for each block of the cluster in every thread.
template <class State, class Exchange>
__device__ State sum_cluster(State state, Exchange& states_of_blocks, int rank, int blocks) {
  auto words = to_words(state);
  states_of_blocks.exchange(words.at, rank, blocks);
  State total;
  for (int block = 0; block < blocks; ++block) {
    UNROLL for (int i = 0; i < sizeof(State) / 4; ++i) words.at[i] =
        states_of_blocks.from[block][i];
    total = total + __builtin_bit_cast(State, words);
  }
  return total;
}

template <class Op, Walk kWalk, int kVecs, int kRank, bool kClustered>
__global__ void __launch_bounds__(512)
    resident(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  static_assert(Tile::kRows || !kClustered);
  __shared__ ptx::ClusterExchange<sizeof(typename Op::State) / 4> states_of_blocks;
  if constexpr (kClustered) states_of_blocks.open(shape.splits);
  Tile tile(tensors, shape, blockIdx.x);
  tile.load(tile.split);
  typename Op::State states[Tile::kLines];
  tile.add_to(states);
  sum_lines<true, Tile>(states);
  if constexpr (kClustered)
    states[0] = sum_cluster(states[0], states_of_blocks, tile.split, shape.splits);

  typename Op::Factor factors[Tile::kLines];
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    factors[line] = Op::result(states[line], shape.scalars);
  }
  tile.keep_packed();
  tile.template store<true>(factors);
}

template <class Op, Walk kWalk, int kVecs, int kRank>
__global__ void __launch_bounds__(512)
    reduce(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  ptx::launch_dependents();
  Tile tile(tensors, shape, blockIdx.x);
  typename Op::State states[Tile::kLines];
  NO_UNROLL for (int step = 0; step < int(shape.tiles); ++step) {
    tile.load(tile.split * shape.tiles + step);
    tile.add_to(states);
  }
  sum_lines<false, Tile>(states);
  if (tile.line_thread > 0 || !tile.live) return;

  const i64 stride = shape.across[0].stride.line;
  if (shape.splits > 1) {
    auto* const partials = partial_states(tensors, shape.lines) + tile.split * shape.lines;
    UNROLL for (int line = 0; line < Tile::kLines; ++line) {
      partials[tile.at.line + line * stride] = states[line];
    }
    return;
  }
  using Result = decltype(Op::result(states[0], shape.scalars));
  static_assert(sizeof(Result) <= kResultBytes, "Op::result is larger than plans allow");
  struct alignas(Tile::kLines > 1 ? 16 : alignof(Result)) Results {
    Result of[Tile::kLines];
  } results;
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    results.of[line] = Op::result(states[line], shape.scalars);
  }
  Result* const first = Op::results(tensors) + tile.at.line;
  if (kWalk == kColumnVectors && stride == 1) {
    *reinterpret_cast<Results*>(first) = results;
  } else {
    UNROLL for (int line = 0; line < Tile::kLines; ++line) {
      first[line * stride] = results.of[line];
    }
  }
}

template <class Op, Walk kWalk, int kVecs, int kRank>
__global__ void __launch_bounds__(512)
    apply(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  // From the last block to the first: what a reduction read last is still in L2.
  Tile tile(tensors, shape, gridDim.x - 1 - blockIdx.x);
  if (!tile.live) return;
  tile.load(tile.split);
  ptx::await_prior_grid();
  typename Op::Factor factors[Tile::kLines];
  const Places& stride = shape.across[0].stride;
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    factors[line] =
        Op::factor(tensors, tile.at.line + line * stride.line, tile.at.grad + line * stride.grad);
  }
  tile.template store<false>(factors);
}
