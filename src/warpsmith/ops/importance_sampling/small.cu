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

// Word j of the merged estimate, which kMergers neighbouring lanes work out together.
template <int kMergers, int kDims, int kParts, class Word>
__device__ float merged(const Word (&parts)[kParts][kDims + kScalars], int j) {
  const auto word = [&](int i, int at) {
    return __builtin_bit_cast(float, parts[i + threadIdx.x % kMergers][at]);
  };
  float top = word(0, kDims + kTop), total = 0.0f;
  UNROLL for (int i = kMergers; i < kParts; i += kMergers) top = fmaxf(top, word(i, kDims + kTop));
  top = warp_reduce(top, Max{}, 1, kMergers);
  UNROLL for (int i = 0; i < kParts; i += kMergers) {
    const float shrink = fast_exp(word(i, kDims + kTop) - top);
    total = fmaf(word(i, j), j == kDims + kSquares ? shrink * shrink : shrink, total);
  }
  total = warp_reduce(total, Sum{}, 1, kMergers);
  return j == kDims + kTop ? top : total;
}

// q, the components, and as many of no weight as make whole fours. A thread fills in kEach
// dimensions of one.
template <class P, int kLanes, int kEach>
struct Gaussians {
  static constexpr int kFillers = 4 * kLanes / kEach;  // of a Gaussian
  struct alignas(16) Four {
    float at[4];
  };
  struct Loaded {
    P mu[kEach], std[kEach], weight;
  };

  Four mus[kThreads * kEach / 4], precisions[kThreads * kEach / 4];
  Four log_scales[kThreads / kFillers / 4];

  __device__ static Loaded load(const Inputs& in, const Problem& problem, int batch) {
    const int k = min(int(threadIdx.x / kFillers), int(problem.components)) - 1;
    const auto element = [&](const Parameter& of, const void* data, int row, int column) {
      const int at = batch * int(of.batch_stride) + row * int(of.row_stride);
      return static_cast<const P*>(data) + (at + column * int(of.column_stride));
    };
    Loaded loaded;
    UNROLL for (int e = 0; e < kEach; ++e) {
      const int d = min(int(threadIdx.x % kFillers * kEach + e), int(problem.dim) - 1);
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
    const int gaussian = threadIdx.x / kFillers;
    float log_stds = 0.0f;
    UNROLL for (int e = 0; e < kEach; ++e) {
      const u32 at = threadIdx.x * kEach + e;
      const bool inside = at % (4 * kLanes) < u32(problem.dim);
      const float std = to_float(loaded.std[e]);
      mus[at / 4].at[at % 4] = to_float(loaded.mu[e]);
      precisions[at / 4].at[at % 4] = inside ? ptx::reciprocal(std) : 0.0f;
      log_stds += inside ? ptx::log2(std) : 0.0f;
    }
    const float given = gaussian > int(problem.components) ? 0.0f : to_float(loaded.weight);
    const float weight = gaussian ? given : 1.0f;
    const bool tiny = weight < 0x1p-100f;  // log2 would take a subnormal number for 0.
    const float log_weight = ptx::log2(tiny ? weight * 0x1p32f : weight) - (tiny ? 32 : 0);
    log_stds = warp_reduce(log_stds, Sum{}, 1, kFillers);
    if (threadIdx.x % kFillers) return;
    log_scales[gaussian / 4].at[gaussian % 4] = kLn2 * (log_weight - log_stds);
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
template <class T, class P, int kLanes, int kEach, bool kPacked, Task kTask>
__global__ void __launch_bounds__(kThreads)
    estimate_small(const ForwardTensors tensors, const Problem problem) {
  constexpr int kDims = 4 * kLanes, kGroups = kWarp / kLanes, kWords = kDims + kScalars;
  using Owners = Fold<4, 1, kLanes>;
  using Table = Gaussians<P, kLanes, kEach>;
  __shared__ Table table;
  __shared__ float of_warps[kWarps][kWords];
  __shared__ u32 of_block[kWords];
  __shared__ ptx::ClusterExchange<kWords> cluster;

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int batch = blockIdx.x / kBlocks, block = blockIdx.x % kBlocks;
  const int count = problem.count, dim = problem.dim, first_dim = lane % kLanes * 4;
  const int gaussians = problem.gaussians;
  const bool fills =
      kTask == kImportance && warp * kWarp < ((gaussians + 3) & ~3) * Table::kFillers;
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
  cluster.open(block == 0 ? kBlocks : 0);  // All blocks send to the first alone.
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

  // Four lanes merge each word over the warps, and later over the blocks.
  const int j = min(int(threadIdx.x / 4), kWords - 1);
  const bool merges = warp * kWarp < 4 * kWords, leads = threadIdx.x == 4 * j;
  if (merges) {
    const float word = merged<4, kDims>(of_warps, j);
    if (leads) of_block[j] = __float_as_uint(word);
  }
  __syncthreads();
  cluster.exchange(of_block, block, 1);
  if (block > 0 || !merges) return;
  const float word = merged<4, kDims>(cluster.from, j);
  const float sum = merged<4, kDims>(cluster.from, kDims + kSum);
  if (!leads) return;
  const bool is_ess = j == kDims + kSquares, is_evidence = j == kDims + kTop;
  const float ratio = (j < kDims ? word : sum) / (j < kDims ? sum : is_ess ? word : float(count));
  if (j < dim) tensors.mean[batch * dim + j] = ratio;
  if (is_ess) tensors.ess[batch] = sum == 0.0f ? 0.0f : ratio * sum;
  if (is_evidence) tensors.log_evidence[batch] = fmaf(kLn2, ptx::log2(ratio), word);
}
