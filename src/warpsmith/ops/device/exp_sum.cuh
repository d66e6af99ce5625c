// A running Σ exp(x), kept as exp(top) · sum so that it neither overflows nor vanishes.
#pragma once

#include "numbers.cuh"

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

  template <int N, class Element>
  __device__ void add(Element x) {
    float largest = x(0);
    UNROLL for (int i = 1; i < N; ++i) largest = fmaxf(largest, x(i));
    const float old_sum = sum, shrink = raise(largest);
    float batch = fast_exp(x(0) - top);
    UNROLL for (int i = 1; i < N; ++i) batch += fast_exp(x(i) - top);
    sum = fmaf(old_sum, shrink, batch);
  }

  __device__ ExpSum operator+(ExpSum other) const {
    const float shrink = fast_exp(-fabsf(top - other.top));
    return top >= other.top ? ExpSum{top, fmaf(other.sum, shrink, sum)}
                            : ExpSum{other.top, fmaf(sum, shrink, other.sum)};
  }

  __device__ float log() const { return fmaf(ptx::log2(sum), kLn2, top); }
};
