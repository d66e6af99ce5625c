// The kernels that hold their elements in registers.
//
//   resident   reduces and maps a line that fits in the registers of a block or a cluster
//   reduce     streams through a line of any length, and leaves its result or a partial state
//   apply      maps a line with what is known about it
#pragma once

#include "../block_reduce.cuh"
#include "../results.cuh"
#include "tile.cuh"

// Leaves the sum of one state for each block of the cluster in every thread.
template <class State, class Exchange>
__device__ State sum_cluster(State state, Exchange& states_of_blocks, int rank, int blocks) {
  auto words = to_words(state);
  states_of_blocks.exchange(words.at, rank, blocks);
  State total = {};
  for (int block = 0; block < blocks; ++block) {
    UNROLL for (int i = 0; i < sizeof(State) / 4; ++i) words.at[i] =
        states_of_blocks.from[block][i];
    total = total + __builtin_bit_cast(State, words);
  }
  return total;
}

template <class Op, Walk kWalk, int kVecs, int kRank, bool kClustered>
__global__ void __launch_bounds__(512)
    resident(const LineTensors<Op> tensors, const LineShape<Op, kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  static_assert(Tile::kRows || !kClustered);
  __shared__ ptx::ClusterExchange<sizeof(typename Op::State) / 4> states_of_blocks;
  if constexpr (kClustered) states_of_blocks.open(shape.splits);
  Tile tile(tensors, shape, blockIdx.x);
  tile.load(tile.split);
  typename Op::State states[Tile::kLines] = {};
  tile.add_to(states);
  sum_lines<true, Tile>(states);
  if constexpr (kClustered)
    states[0] = sum_cluster(states[0], states_of_blocks, tile.split, shape.splits);

  typename Op::Factor factors[Tile::kLines];
  UNROLL for (int i = 0; i < Tile::kLines; ++i) factors[i] = Op::finish(states[i], tile.line(i));
  if (tile.live && tile.line_thread == 0 && tile.split == 0) {
    write_results(tile.line(), factors, shape.across[0].stride);
  }
  tile.keep_packed(kClustered ? 0 : shape.splits - 1);  // A cluster's wait hides them enough.
  tile.template store<true>(factors);
}

template <class Op, Walk kWalk, int kVecs, int kRank>
__global__ void __launch_bounds__(512)
    reduce(const LineTensors<Op> tensors, const LineShape<Op, kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  ptx::launch_dependents();
  Tile tile(tensors, shape, blockIdx.x);
  typename Op::State states[Tile::kLines] = {};
  NO_UNROLL for (int step = 0; step < int(shape.tiles); ++step) {
    tile.load(tile.split * shape.tiles + step);
    tile.add_to(states);
  }
  sum_lines<false, Tile>(states);
  if (tile.line_thread > 0 || !tile.live) return;

  if (shape.splits > 1) {
    auto* const partials = partial_states(tensors, shape.lines) + tile.split * shape.lines;
    UNROLL for (int i = 0; i < Tile::kLines; ++i) partials[tile.line(i).number] = states[i];
    return;
  }
  typename Op::Factor factors[Tile::kLines];
  UNROLL for (int i = 0; i < Tile::kLines; ++i) {
    factors[i] = Op::finish(states[i], tile.line(i));
    if constexpr (kOutputs<Op>) stored_factor(tile.line(i)) = factors[i];
  }
  write_results(tile.line(), factors, shape.across[0].stride);
}

template <class Op, Walk kWalk, int kVecs, int kRank>
__global__ void __launch_bounds__(512)
    apply(const LineTensors<Op> tensors, const LineShape<Op, kRank> shape) {
  using Tile = LineTile<Op, kWalk, kVecs>;
  // From the last block to the first: what a reduction read last is still in L2.
  Tile tile(tensors, shape, gridDim.x - 1 - blockIdx.x);
  if (!tile.live) return;
  tile.load(tile.split);
  ptx::await_prior_grid();
  typename Op::Factor factors[Tile::kLines];
  UNROLL for (int i = 0; i < Tile::kLines; ++i) factors[i] = factor_of(tile.line(i));
  tile.template store<false>(factors);
}
