// What the losses add up beside Σ exp(z). Like ExpSum, each keeps its terms relative to the largest
// logit so far, so a row gives the same results wherever it is shifted.
#pragma once

#include "../device/exp_sum.cuh"

// With d = scale · (u - top), sum is Σ 2^d and moment is Σ 2^d · d.
struct EntropySum {
  static constexpr float kVanishes = -256.0f;  // Stands for any lower d, since 0 · -inf is NaN.
  float top = -kLargest, sum = 0.0f, moment = 0.0f;
  float scale = 0.0f;  // log2(e) / temperature, once there are terms

  __device__ void raise(float u) {
    const float old_top = top;
    top = fminf(fmaxf(top, u), kLargest);
    const float d = fmaxf(scale * (old_top - top), kVanishes), shrink = ptx::exp2(d);
    moment = fmaf(d, sum, moment) * shrink;
    sum *= shrink;
  }

  // Of a u that is not above top.
  __device__ void add(float u) {
    const float d = scale * (u - top), term = ptx::exp2(d);
    sum += term;
    moment = fmaf(term, fmaxf(d, kVanishes), moment);
  }

  __device__ EntropySum operator+(EntropySum other) const {
    const bool higher = top >= other.top;
    EntropySum low = higher ? other : *this, high = higher ? *this : other;
    low.raise(high.top);
    return {high.top, high.sum + low.sum, high.moment + low.moment, fmaxf(scale, other.scale)};
  }

  __device__ float entropy(float log_sum) const { return log_sum - kLn2 * moment / sum; }
};

// For label smoothing: mass is Σ w and moment is Σ w · (u - top), over the classes' weights w.
struct SmoothedSum {
  ExpSum exps;
  float mass = 0.0f, moment = 0.0f;

  __device__ float moment_under(float top) const {
    return fmaf(mass, fmaxf(exps.top - top, -kLargest), moment);
  }

  __device__ SmoothedSum operator+(SmoothedSum other) const {
    const ExpSum both = exps + other.exps;
    return {both, mass + other.mass, moment_under(both.top) + other.moment_under(both.top)};
  }
};
