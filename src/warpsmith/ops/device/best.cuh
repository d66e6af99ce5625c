// The running maximum of one element of a node's messages, and the edge that it came from.
#pragma once

#include "numbers.cuh"

template <bool kWinners>
struct Best {
  float value = -kInfinity;

  __device__ void meet(float message, int) { value = ptx::max_or_nan(value, message); }
  __device__ Best operator()(Best a, Best b) const { return {ptx::max_or_nan(a.value, b.value)}; }
};

template <>
struct Best<true> {
  float value = -kInfinity;
  int edge = -1;

  // A lane meets edges in rising order, so the lower of a tie stays.
  __device__ void meet(float message, int j) {
    if (!(message <= value)) edge = j;
    value = ptx::max_or_nan(value, message);
  }

  __device__ Best operator()(Best a, Best b) const {
    const bool second = b.value > a.value || (!(b.value < a.value) && u32(b.edge) < u32(a.edge));
    return {ptx::max_or_nan(a.value, b.value), second ? b.edge : a.edge};
  }
};
