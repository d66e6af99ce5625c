// What every kernel of importance sampling is given. See problem.py and passes.py.
#pragma once

#include "../device/exp_sum.cuh"
#include "../device/warp.cuh"

enum Task {
  kImportance,  // weigh the samples by p / q, and estimate
  kLogProb,     // log p alone
  kGiven,       // estimate from given log weights
};

constexpr float kHalfLog2Pi = 0.9189385332046727f;
// Only a component of weight 0 can outweigh the mixture by this much. The cap keeps the gradient of
// that weight finite.
constexpr float kLargestLogRatio = 80.0f;
// How many standard deviations from the origin count as far.
constexpr float kFar = 16.0f;

struct Inputs {
  char* workspace;
  const void* samples;
  const void *mix_weights, *mix_mus, *mix_stds, *q_mu, *q_std;
  const void* log_weights;
};

struct ForwardTensors {
  Inputs in;
  float *mean, *ess, *log_evidence;
  float* normalizer;  // top, Σw and the mean from the centre, for the backward pass; or null
  float* log_prob;
  float* densities;  // of each sample under each Gaussian, for the backward pass; or null
};

// The inputs' gradients are dense, and null if unwanted. A parameter has one for each mixture.
struct BackwardTensors {
  Inputs in;
  const float *ess, *normalizer, *densities;
  const float *grad_mean, *grad_ess, *grad_log_evidence, *grad_log_prob;  // null if unused
  void* grad_samples;
  void *grad_mix_weights, *grad_mix_mus, *grad_mix_stds, *grad_q_mu, *grad_q_std;
  void* grad_log_weights;
};

struct Parameter : Operand {
  i64 batch_stride;  // 0 if all batches share it

  __device__ const void* of(const void* data, i64 batch) const {
    return static_cast<const char*>(data) + Operand{type, batch_stride, 0}.offset(batch, 0);
  }

  __device__ void store_gradient(void* gradient, i64 at, float value) const {
    if (gradient) Operand{type, 0, 1}.store(gradient, 0, at, value);
  }
};

struct Problem {
  i64 batches, count, dim, components;  // ..., N, D, K
  i64 gaussians;                        // the mixture's, then q if there is one
  i64 mixtures;                         // one for all batches, or one for each
  i64 batch_stride, sample_stride, dim_stride;
  Parameter mix_weights, mix_mus, mix_stds, q_mu, q_std;
  Operand log_weights;

  // The inputs, with the parameters of one batch.
  __device__ Inputs select(Inputs in, i64 batch) const {
    in.mix_weights = mix_weights.of(in.mix_weights, batch);
    in.mix_mus = mix_mus.of(in.mix_mus, batch);
    in.mix_stds = mix_stds.of(in.mix_stds, batch);
    in.q_mu = q_mu.of(in.q_mu, batch);
    in.q_std = q_std.of(in.q_std, batch);
    return in;
  }

  // Of Gaussian k, from selected inputs.
  __device__ float weight(const Inputs& in, i64 k) const {
    return k == components ? 1.0f : mix_weights.load(in.mix_weights, 0, k);
  }
  __device__ float mu(const Inputs& in, i64 k, i64 d) const {
    const bool is_q = k == components;
    return Operand(is_q ? q_mu : mix_mus).load(is_q ? in.q_mu : in.mix_mus, is_q ? 0 : k, d);
  }
  __device__ float std(const Inputs& in, i64 k, i64 d) const {
    const bool is_q = k == components;
    return Operand(is_q ? q_std : mix_stds).load(is_q ? in.q_std : in.mix_stds, is_q ? 0 : k, d);
  }

  __device__ void store_dweight(const BackwardTensors& to, i64 mixture, i64 k, float value) const {
    if (k == components) return;
    mix_weights.store_gradient(to.grad_mix_weights, mixture * components + k, value);
  }
  __device__ void store_dmu(const BackwardTensors& to, i64 mixture, i64 k, i64 d,
                            float value) const {
    if (k == components) return q_mu.store_gradient(to.grad_q_mu, mixture * dim + d, value);
    mix_mus.store_gradient(to.grad_mix_mus, (mixture * components + k) * dim + d, value);
  }
  __device__ void store_dstd(const BackwardTensors& to, i64 mixture, i64 k, i64 d,
                             float value) const {
    if (k == components) return q_std.store_gradient(to.grad_q_std, mixture * dim + d, value);
    mix_stds.store_gradient(to.grad_mix_stds, (mixture * components + k) * dim + d, value);
  }
};

// Where q lies far out, samples and means are measured from its centre. That subtraction is exact,
// and saves the digits that the mean, and its gradient, would otherwise spend on the distance.
__device__ inline float centre_of(const Inputs& in, const Problem& problem, i64 d) {
  if (!in.q_mu || d >= problem.dim) return 0.0f;
  const float mu = problem.q_mu.load(in.q_mu, 0, d);
  return fabsf(mu) > kFar * problem.q_std.load(in.q_std, 0, d) ? mu : 0.0f;
}

// A batch's estimate and its gradients, as they bear on the samples' log weights.
struct EstimateGradient {
  const float* kept;
  float top, inverse_sum, ess, dess, dlog_evidence;

  __device__ EstimateGradient(const BackwardTensors& tensors, const Problem& problem, i64 batch)
      : kept(tensors.normalizer + batch * (2 + problem.dim)),
        top(kept[0]),
        inverse_sum(1.0f / kept[1]),
        ess(tensors.ess[batch]),
        dess(tensors.grad_ess ? tensors.grad_ess[batch] : 0.0f),
        dlog_evidence(tensors.grad_log_evidence ? tensors.grad_log_evidence[batch] : 0.0f) {}

  // A sample's normalised weight w, and the gradient a of its log weight, from its
  // pull = dmean · (x - mean). Both are 0 for a sample of no weight.
  __device__ void weigh(float log_weight, float pull, float& w, float& a) const {
    const bool weightless = log_weight == -kInfinity;
    w = weightless ? 0.0f : fast_exp(log_weight - top) * inverse_sum;
    const float slope = pull + 2.0f * dess * ess * (1.0f - w * ess) + dlog_evidence;
    a = weightless ? 0.0f : w * slope;
  }
};
