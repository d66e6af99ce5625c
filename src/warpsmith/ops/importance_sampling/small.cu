// The estimate from a small input, which is all latency: a trip to memory, and then a chain of
// instructions that nothing hides. So all loads leave at once, indices have 32 bits, and a cluster
// takes each batch and needs no second launch. The sums are those of forward.cu, but the bits
// differ, so no backward pass may follow.
//
// kLanes neighbouring lanes share four samples, and each holds four dimensions of them.
#include "arguments.cuh"

constexpr int kBlocks = 8, kWarps = 16, kThreads = kWarps * kWarp;

// A partial estimate is Σw·x for each dimension, and then these.
enum Scalar { kSum, kSquares, kTop, kScalars };

// Word j of the merged estimate.
template <int kDims, int kParts, class Word>
__device__ float merged(const Word (&parts)[kParts][kDims + kScalars], int j) {
  const auto word = [&](int part, int at) { return __builtin_bit_cast(float, parts[part][at]); };
  float top = word(0, kDims + kTop), total = 0.0f;
  UNROLL for (int i = 1; i < kParts; ++i) top = fmaxf(top, word(i, kDims + kTop));
  const float rate = j == kDims + kSquares ? 2 * kLog2E : kLog2E;
  UNROLL for (int i = 0; i < kParts; ++i) {
    total = fmaf(word(i, j), ptx::exp2((word(i, kDims + kTop) - top) * rate), total);
  }
  return j == kDims + kTop ? top : total;
}

// q, the components, and as many of no weight as make whole fours. A thread fills in four
// dimensions.
template <class P, int kLanes>
struct Gaussians {
  struct alignas(16) Four {
    float at[4];
  };
  struct Loaded {
    P mu[4], std[4], weight;
  };

  Four mus[kThreads], precisions[kThreads], log_scales[kThreads / kLanes / 4];

  __device__ static Loaded load(const Inputs& in, const Problem& problem, int batch) {
    const int k = min(int(threadIdx.x / kLanes), int(problem.components)) - 1;
    const auto element = [&](const Parameter& of, const void* data, int row, int column) {
      const int at = batch * int(of.batch_stride) + row * int(of.row_stride);
      return static_cast<const P*>(data) + (at + column * int(of.column_stride));
    };
    Loaded loaded;
    UNROLL for (int e = 0; e < 4; ++e) {
      const int d = min(int(threadIdx.x % kLanes * 4 + e), int(problem.dim) - 1);
      loaded.mu[e] = *(k < 0 ? element(problem.q_mu, in.q_mu, 0, d)
                             : element(problem.mix_mus, in.mix_mus, k, d));
      loaded.std[e] = *(k < 0 ? element(problem.q_std, in.q_std, 0, d)
                              : element(problem.mix_stds, in.mix_stds, k, d));
    }
    loaded.weight = *element(problem.mix_weights, in.mix_weights, 0, max(k, 0));
    return loaded;
  }

  // The term in 2π is left out, since p and q share it.
  __device__ void fill(const Loaded& loaded, const Problem& problem) {
    const int gaussian = threadIdx.x / kLanes;
    Four mu, precision;
    float log_stds = 0.0f;
    UNROLL for (int e = 0; e < 4; ++e) {
      const bool inside = threadIdx.x % kLanes * 4 + e < int(problem.dim);
      mu.at[e] = to_float(loaded.mu[e]);
      precision.at[e] = inside ? ptx::reciprocal(to_float(loaded.std[e])) : 0.0f;
      log_stds += inside ? ptx::log2(to_float(loaded.std[e])) : 0.0f;
    }
    mus[threadIdx.x] = mu, precisions[threadIdx.x] = precision;
    const float weight = gaussian > int(problem.components) ? 0.0f : to_float(loaded.weight);
    const float log_weight = logf(gaussian ? weight : 1.0f);
    log_stds = warp_reduce(log_stds, Sum{}, 1, kLanes);
    if (threadIdx.x % kLanes == 0) {
      log_scales[gaussian / 4].at[gaussian % 4] = fmaf(-kLn2, log_stds, log_weight);
    }
  }

  // log p - log q of the samples that the lane owns.
  template <class Owners>
  __device__ void weigh(const float (&x)[4][4], int gaussians, float* log_weights) const {
    ExpSum p[Owners::kKept];
    float log_q[Owners::kKept] = {};
    NO_UNROLL for (int first = 0; first < gaussians; first += 4) {
      float squares[4][4] = {};
      UNROLL for (int g = 0; g < 4; ++g) {
        const int at = (first + g) * kLanes + threadIdx.x % kLanes;
        const Four mu = mus[at], precision = precisions[at];
        UNROLL for (int s = 0; s < 4; ++s) {
          UNROLL for (int e = 0; e < 4; ++e) {
            const float z = (x[s][e] - mu.at[e]) * precision.at[e];
            squares[g][s] = fmaf(z, z, squares[g][s]);
          }
        }
        Owners::reduce(squares[g], threadIdx.x);
      }
      const Four scales = log_scales[first / 4];
      UNROLL for (int o = 0; o < Owners::kKept; ++o) {
        const auto term = [&](int g) { return fmaf(-0.5f, squares[g][o], scales.at[g]); };
        if (first == 0) log_q[o] = term(0);
        p[o].template add<4>([&](int g) { return first + g ? term(g) : -kInfinity; });
      }
    }
    UNROLL for (int o = 0; o < Owners::kKept; ++o) log_weights[o] = p[o].log() - log_q[o];
  }
};

// P is the type of all parameters, or of the given log weights.
template <class T, class P, int kLanes, bool kPacked, Task kTask>
__global__ void __launch_bounds__(kThreads)
    estimate_small(const ForwardTensors tensors, const Problem problem) {
  constexpr int kDims = 4 * kLanes, kGroups = kWarp / kLanes, kWords = kDims + kScalars;
  using Owners = Fold<4, 1, kLanes>;
  using Table = Gaussians<P, kLanes>;
  __shared__ Table table;
  __shared__ float of_warps[kWarps][kWords];
  __shared__ u32 of_block[kWords];
  __shared__ ptx::ClusterExchange<kWords> cluster;

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int batch = blockIdx.x / kBlocks, block = blockIdx.x % kBlocks;
  const int count = problem.count, dim = problem.dim, first_dim = lane % kLanes * 4;
  const int gaussians = problem.gaussians;
  const bool fills = kTask == kImportance && warp * kGroups < ((gaussians + 3) & ~3);
  int first = (warp * kBlocks + block) * 4 * kGroups + lane / kLanes;  // of the lane's samples

  // Past the last sample or dimension, an earlier one is read and then given no weight.
  float x[4][4], log_weights[Owners::kKept];
  const auto owned = [&](int o) { return first + (Owners::first(lane) + o) * kGroups; };
  const auto load_samples = [&] {
    const T* const all = static_cast<const T*>(tensors.in.samples);
    UNROLL for (int s = 0; s < 4; ++s) {
      const int n = min(first + s * kGroups, count - 1);
      const int row = batch * int(problem.batch_stride) + n * int(problem.sample_stride);
      if constexpr (kPacked) {
        const auto vec = Vec<T, 4>::load(all + (row + min(first_dim, dim - 4)));
        UNROLL for (int e = 0; e < 4; ++e) x[s][e] = vec[e];
      } else {
        UNROLL for (int e = 0; e < 4; ++e) {
          x[s][e] = to_float(all[row + min(first_dim + e, dim - 1) * int(problem.dim_stride)]);
        }
      }
    }
    UNROLL for (int o = 0; kTask == kGiven && o < Owners::kKept; ++o) {
      const int at = batch * int(problem.log_weights.row_stride) +
                     min(owned(o), count - 1) * int(problem.log_weights.column_stride);
      log_weights[o] = to_float(static_cast<const P*>(tensors.in.log_weights)[at]);
    }
  };

  typename Table::Loaded parameters;
  if (fills) parameters = Table::load(tensors.in, problem, batch);
  load_samples();
  cluster.open(kBlocks);
  if (fills) table.fill(parameters, problem);
  if constexpr (kTask == kImportance) __syncthreads();

  ExpSum weights;
  float sums[2] = {}, moments[4] = {};  // kSum and kSquares, and Σw·x
  while (first - lane / kLanes < count) {
    if constexpr (kTask == kImportance) table.template weigh<Owners>(x, gaussians, log_weights);
    float top = -kInfinity, w[Owners::kKept];
    UNROLL for (int o = 0; o < Owners::kKept; ++o) {
      if (owned(o) >= count) log_weights[o] = -kInfinity;
      top = fmaxf(top, log_weights[o]);
    }
    const float shrink = weights.raise(warp_reduce(top, Max{}));
    sums[kSum] *= shrink, sums[kSquares] *= shrink * shrink;
    UNROLL for (float& moment : moments) moment *= shrink;
    UNROLL for (int o = 0; o < Owners::kKept; ++o) {
      w[o] = fast_exp(log_weights[o] - weights.top);
      if (Owners::leads(lane)) sums[kSum] += w[o], sums[kSquares] += w[o] * w[o];
      if (log_weights[o] == -kInfinity) w[o] = -1.0f;  // It adds nothing, even if x is NaN.
    }
    UNROLL for (int s = 0; s < 4; ++s) {
      float weight = w[s % Owners::kKept];
      if (kLanes > 1) weight = __shfl_sync(kAllLanes, weight, Owners::holder(s), kLanes);
      UNROLL for (int e = 0; e < 4; ++e) {
        if (weight != -1.0f) moments[e] = fmaf(weight, x[s][e], moments[e]);
      }
    }
    first += kBlocks * kWarps * 4 * kGroups;
    if (first - lane / kLanes < count) load_samples();
  }

  using Groups = Fold<4, kLanes, kWarp>;
  using Lanes = Fold<2, 1, kWarp>;
  Groups::reduce(moments, lane);
  Lanes::reduce(sums, lane);
  UNROLL for (int i = 0; i < Groups::kKept; ++i) {
    if (Groups::leads(lane)) of_warps[warp][first_dim + Groups::first(lane) + i] = moments[i];
  }
  if (Lanes::leads(lane)) of_warps[warp][kDims + Lanes::first(lane)] = sums[0];
  if (lane == 0) of_warps[warp][kDims + kTop] = weights.top;
  __syncthreads();
  if (threadIdx.x < kWords) {
    of_block[threadIdx.x] = __float_as_uint(merged<kDims>(of_warps, threadIdx.x));
  }
  __syncthreads();
  cluster.exchange(of_block, block, kBlocks);

  // A thread for each dimension, and one for the scalars.
  const int d = threadIdx.x;
  if (block > 0 || (d >= dim && d != kThreads - 1)) return;
  const float sum = merged<kDims>(cluster.from, kDims + kSum);
  if (d < dim) {
    tensors.mean[batch * dim + d] = merged<kDims>(cluster.from, d) / sum;
  } else {
    const float squares = merged<kDims>(cluster.from, kDims + kSquares);
    tensors.ess[batch] = sum == 0.0f ? 0.0f : sum / squares * sum;
    tensors.log_evidence[batch] = merged<kDims>(cluster.from, kDims + kTop) + logf(sum / count);
  }
}
