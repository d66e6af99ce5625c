// Sums over the threads that share a line.
#pragma once

#include "policy.cuh"
#include "../device/warp.cuh"

// Leaves the sum over threadIdx.x in every thread. More than a warp of them is the whole block.
template <class State>
__device__ State sum_row(State state, State* shared) {
  state = warp_reduce(state, Sum{}, 1, blockDim.x);
  if (blockDim.x <= kWarp) return state;
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) shared[threadIdx.x / kWarp] = state;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? shared[lane] : State{});
}

// Leaves the sums over threadIdx.y in the threads with threadIdx.y == 0, or in all of them.
template <bool kForAll, class State, int kLines>
__device__ void sum_columns(State (&states)[kLines], State* shared) {
  if (blockDim.y == 1) return;
  // The width is a power of two. A part is the rows of one warp, or one row of several warps.
  const int width = blockDim.x, shift = 5 - __popc((width - 1) % kWarp);
  const int parts = blockDim.y >> shift, own_part = threadIdx.y >> shift;
  UNROLL for (int line = 0; line < kLines; ++line) {
    states[line] = warp_reduce(states[line], Sum{}, width);
    if (threadIdx.y == own_part << shift) {
      shared[(own_part * kLines + line) * width + threadIdx.x] = states[line];
    }
  }
  __syncthreads();
  NO_UNROLL for (int line = threadIdx.y; line < kLines; line += blockDim.y) {
    State total = {};
    _Pragma("unroll 4") for (int part = 0; part < parts; ++part) {
      total = total + shared[(part * kLines + line) * width + threadIdx.x];
    }
    shared[line * width + threadIdx.x] = total;
  }
  __syncthreads();
  if (!kForAll && threadIdx.y > 0) return;
  UNROLL for (int line = 0; line < kLines; ++line) {
    states[line] = shared[line * width + threadIdx.x];
  }
}

// Leaves the sums over threads that are `width` apart in the first of each. It takes more barriers
// than `sum_columns`, but any width and any height, so no lane idles beside odd columns.
template <class State>
__device__ State sum_tree(State state, State* shared, int line_thread, int line_threads,
                          int width) {
  static_assert(sizeof(State) <= STATE_BYTES, "Op::State is larger than the plan's state_bytes");
  State* const own = shared + block_thread();
  NO_UNROLL for (int left = line_threads; left > 1;) {
    const int kept = (left + 1) >> 1;
    if (line_thread >= kept && line_thread < left) *own = state;
    __syncthreads();
    if (line_thread + kept < left) state = state + own[kept * width];
    left = kept;
  }
  return state;
}

template <bool kForAll, class Tile, class State>
__device__ void sum_lines(State (&states)[Tile::kLines]) {
  static_assert(sizeof(State) <= STATE_BYTES, "Op::State is larger than the plan's state_bytes");
  State* const shared = ptx::shared_memory<State>();
  if constexpr (Tile::kRows) {
    states[0] = sum_row(states[0], shared);
  } else {
    sum_columns<kForAll>(states, shared);
  }
}
