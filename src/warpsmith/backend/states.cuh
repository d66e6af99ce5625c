// The parts of generated policies: running reductions, and arithmetic with PyTorch's corner cases.
//
// In `add(each)`, each(visit) calls visit(term) for a batch of terms, and may be called again.
#pragma once

#include "../ops/reduction/reduction.cuh"

// Never part of a fused multiply-add, so that x · s - max(x · s) is 0 at the maximum.
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline i64 multiply(i64 a, i64 b) { return a * b; }
__device__ inline bool multiply(bool a, bool b) { return a && b; }

// Within 2 ulp over the whole range. A divisor that a line shares leaves two multiplications.
__device__ inline float divide(float a, float b) {
  const float scale = fabsf(b) < 0x1p-100f ? 0x1p24f : fabsf(b) > 0x1p100f ? 0x1p-24f : 1.0f;
  return multiply(a * scale, ptx::reciprocal(b * scale));
}

// `fast_exp` flushes subnormal results to 0, whose logarithm is -inf. Its square does not.
__device__ inline float exponential(float x) {
  const float root = ptx::exp2(x * (0.5f * kLog2E));
  return multiply(root, root);
}

__device__ inline float maximum(float a, float b) { return ptx::max_or_nan(a, b); }
__device__ inline float minimum(float a, float b) { return -ptx::max_or_nan(-a, -b); }
__device__ inline i64 maximum(i64 a, i64 b) { return max(a, b); }
__device__ inline i64 minimum(i64 a, i64 b) { return min(a, b); }

// An index out of range ends the kernel, as it does in PyTorch's own.
__device__ inline i64 checked(i64 index, i64 size) {
  if (index < 0 || index >= size) __trap();
  return index;
}

struct RunningSum {
  float sum = 0.0f;

  __device__ void add(auto each) {
    float batch = -0.0f;
    each([&](float x) { batch += x; });
    sum += batch;
  }

  __device__ RunningSum operator+(RunningSum other) const { return {sum + other.sum}; }
};

struct RunningMax {
  float max = -kInfinity;

  __device__ void add(auto each) {
    each([&](float x) { max = maximum(max, x); });
  }

  __device__ RunningMax operator+(RunningMax other) const { return {maximum(max, other.max)}; }
};

// Σ (x - mean)², by Chan's update of Welford's sums.
struct Welford {
  float count = 0.0f, mean = 0.0f, deviations = 0.0f;

  __device__ void add(auto each) {
    Welford batch;
    float top = -kLargest;  // Summed as offsets from it, equal terms have an exact mean.
    each([&](float x) { top = fmaxf(top, x); });
    each([&](float x) { batch.count += 1.0f, batch.mean += x - top; });
    batch.mean = batch.count ? top + batch.mean / batch.count : 0.0f;
    each([&](float x) { batch.deviations += (x - batch.mean) * (x - batch.mean); });
    *this = *this + batch;
  }

  __device__ Welford operator+(Welford other) const {
    const float total = count + other.count, gap = other.mean - mean;
    const float step = gap * (count ? other.count * ptx::reciprocal(total) : 1.0f);
    return {total, mean + step, deviations + other.deviations + step * count * gap};
  }
};

// With d = x - top(), Σ w · exp(d) for each of kWeights weights, and Σ w · exp(d) · d for the first
// kMoments of them. As in `ExpSum`, the top stays finite, so infinities need no branch.
template <int kWeights, int kMoments>
struct ExpSums {
  float max = -kInfinity;
  float sums[kWeights + kMoments] = {};

  __device__ float top() const { return fminf(fmaxf(max, -kLargest), kLargest); }

  // Weights may cancel the largest terms, and then subnormal ones count.
  __device__ static float exp(float d) { return kWeights > 1 ? exponential(d) : fast_exp(d); }

  __device__ ExpSums raised(float new_max) const {
    ExpSums moved = {new_max};
    const float drop = fmaxf(top() - moved.top(), -kLargest), shrink = exp(drop);
    UNROLL for (int k = 0; k < kWeights + kMoments; ++k) moved.sums[k] = shrink * sums[k];
    UNROLL for (int k = 0; k < kMoments; ++k) moved.sums[kWeights + k] += shrink * drop * sums[k];
    return moved;
  }

  // A term is x and its weights.
  __device__ void add(auto each) {
    float largest = max, batch[kWeights + kMoments] = {};
    each([&](float x, auto...) { largest = maximum(largest, x); });
    *this = raised(largest);
    const float shift = top();
    each([&](float x, auto... weights) {
      const float d = x - shift, power = exp(d), weight[] = {weights...};
      UNROLL for (int k = 0; k < kWeights; ++k) batch[k] += power * weight[k];
      UNROLL for (int k = 0; k < kMoments; ++k) batch[kWeights + k] += power * weight[k] * d;
    });
    UNROLL for (int k = 0; k < kWeights + kMoments; ++k) sums[k] += batch[k];
  }

  __device__ ExpSums operator+(ExpSums other) const {
    ExpSums total = raised(maximum(max, other.max));
    other = other.raised(total.max);
    UNROLL for (int k = 0; k < kWeights + kMoments; ++k) total.sums[k] += other.sums[k];
    return total;
  }
};
