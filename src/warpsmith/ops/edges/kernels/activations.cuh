// The activations. Each gives its value and its slope, and the compiler drops what goes unused.
// `leak` is leaky_relu's slope below zero.
#pragma once

#include "../../device/numbers.cuh"

struct Activated {
  float value, slope;
};

// h · sigmoid(z), where `steepness` is dz/dh.
__device__ inline Activated gated(float h, float z, float steepness) {
  const float gate = ptx::reciprocal(1.0f + fast_exp(-z)), value = h * gate;
  return {value, fmaf(value * (1.0f - gate), steepness, gate)};
}

struct Silu {
  __device__ static Activated at(float h, float) { return gated(h, h, 1.0f); }
};

struct Relu {
  __device__ static Activated at(float h, float) {
    return {ptx::max_or_nan(h, 0.0f), h <= 0.0f ? 0.0f : 1.0f};
  }
};

struct LeakyRelu {
  __device__ static Activated at(float h, float leak) {
    const float slope = h > 0.0f ? 1.0f : leak;
    return {h * slope, slope};
  }
};

struct Gelu {
  __device__ static Activated at(float h, float) {
    constexpr float kInverseRootOfTwo = 0.70710678119f, kInverseRootOfTwoPi = 0.39894228040f;
    const float gate = fmaf(0.5f, erff(kInverseRootOfTwo * h), 0.5f);
    return {h * gate, fmaf(kInverseRootOfTwoPi * h, fast_exp(-0.5f * h * h), gate)};
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
struct GeluTanh {
  __device__ static Activated at(float h, float) {
    constexpr float kLinear = 1.59576912161f, kCubic = 0.044715f * kLinear;
    return gated(h, h * fmaf(kCubic, h * h, kLinear), fmaf(3.0f * kCubic, h * h, kLinear));
  }
};

struct Tanh {
  __device__ static Activated at(float h, float) {
    const float value = tanhf(h);
    return {value, fmaf(-value, value, 1.0f)};
  }
};
