// Reductions among the lanes of a warp.
#pragma once

#include "numbers.cuh"

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

__device__ inline int block_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ inline int block_threads() { return blockDim.x * blockDim.y; }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Any plain struct, as registers.
template <class T>
struct Words {
  u32 at[sizeof(T) / 4];
};

template <class T>
__device__ Words<T> to_words(T value) {
  // This also instantiates Words<T>, which the bit cast of NVRTC 12 does not do by itself.
  static_assert(sizeof(Words<T>) == sizeof(T));
  return __builtin_bit_cast(Words<T>, value);
}

// The value of the lane whose index differs from ours in `bits`.
template <class T>
__device__ T exchange(T value, int bits) {
  auto words = to_words(value);
  UNROLL for (u32& word : words.at) word = __shfl_xor_sync(kAllLanes, word, bits);
  return __builtin_bit_cast(T, words);
}

// Combines the lanes whose indices differ only in the bits from `low` up to, not including, `high`.
template <class T, class Combine = Sum>
__device__ T warp_reduce(T value, Combine combine = {}, int low = 1, int high = kWarp) {
  UNROLL for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bit >= low && bit < high) value = combine(value, exchange(value, bit));
  }
  return value;
}

// warp_reduce of N values at once, for about N shuffles in all. At each step a lane hands half of
// its values to its partner, so the results end up spread over the lanes: results
// first(lane) ... first(lane) + kKept - 1 are in the lane's values[0 ... kKept - 1].
template <int N, int kLow, int kHigh>
struct Fold {
  static constexpr int kBit = kHigh / 2;
  static constexpr bool kHalves = N % 2 == 0;
  static constexpr int kLeft = kHalves ? N / 2 : N;
  using Next = Fold<kLeft, kLow, kBit>;
  static constexpr int kKept = Next::kKept;

  template <class T, class Combine = Sum>
  __device__ static void reduce(T* values, int lane, Combine combine = {}) {
    const bool upper = kHalves && (lane & kBit);
    UNROLL for (int i = 0; i < kLeft; ++i) {
      const T low = values[i], high = values[i + N - kLeft];
      values[i] = combine(upper ? high : low, exchange(upper ? low : high, kBit));
    }
    Next::reduce(values, lane, combine);
  }

  __device__ static int first(int lane) {
    return (kHalves && (lane & kBit) ? kLeft : 0) + Next::first(lane);
  }

  // Where several lanes end with the same results, exactly one of them leads.
  __device__ static bool leads(int lane) {
    return (kHalves || !(lane & kBit)) && Next::leads(lane);
  }

  // The folded bits of the leading lane that has result i.
  __device__ static constexpr int holder(int i) {
    return (i >= kLeft ? kBit : 0) + Next::holder(i % kLeft);
  }
};

template <int N, int kLow>
struct Fold<N, kLow, kLow> {
  static constexpr int kKept = N;
  template <class T, class Combine = Sum>
  __device__ static void reduce(T*, int, Combine = {}) {}
  __device__ static int first(int) { return 0; }
  __device__ static bool leads(int) { return true; }
  __device__ static constexpr int holder(int) { return 0; }
};
