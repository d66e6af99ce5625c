// A running Σ exp(x), kept as exp(top) · sum so that it neither overflows nor vanishes.
#pragma once

#include "numbers.cuh"

// Of a batch of numbers, which each(visit) visits. A NaN among them may be passed over or not.
template <class Each>
__device__ float largest_of(Each each) {
  if constexpr (requires { each.largest(); }) {
    return each.largest();
  } else {
    float largest = kNaN;  // Unlike -inf, this leaves no instruction behind.
    each([&](float x) { largest = fmaxf(largest, x); });
    return largest;
  }
}

// `top` always stays finite, which settles every corner without a branch: -inf adds exp(-inf) = 0,
// +inf makes the sum infinite, NaN makes it NaN, and an empty sum has the logarithm -inf.
struct ExpSum {
  float top = -kLargest;
  float sum = 0.0f;

  // Moves `top` up to x, and returns the factor by which sums kept under the old top shrink.
  __device__ float raise(float x) {
    const float old_top = top;
    top = fminf(fmaxf(top, x), kLargest);
    const float shrink = fast_exp(old_top - top);
    sum *= shrink;
    return shrink;
  }

  template <class Each>
  __device__ void add(Each each) {
    const float old_sum = sum, shrink = raise(largest_of(each));
    float batch = -0.0f;
    each([&](float x) { batch += fast_exp(x - top); });
    sum = fmaf(old_sum, shrink, batch);
  }

  template <int N, class Term>
  __device__ void add(Term term) {
    add([&](auto visit) { UNROLL for (int i = 0; i < N; ++i) visit(term(i)); });
  }

  __device__ ExpSum operator+(ExpSum other) const {
    const float shrink = fast_exp(-fabsf(top - other.top));
    return top >= other.top ? ExpSum{top, fmaf(other.sum, shrink, sum)}
                            : ExpSum{other.top, fmaf(sum, shrink, other.sum)};
  }

  __device__ float log() const { return fmaf(ptx::log2(sum), kLn2, top); }
};
