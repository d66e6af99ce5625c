// A warp's tile of samples, held in registers, and its log-density under a diagonal Gaussian.
//
// kLanes neighbouring lanes form a group that shares kSamples samples; each lane holds kDims
// dimensions of each. A Gaussian's parameters are then read once for kSamples samples, and cost
// three instructions a term. Samples wider than kLanes · kDims are walked chunk by chunk.
#ifndef WARPSMITH_SAMPLES_CUH
#define WARPSMITH_SAMPLES_CUH

#include "../core/exp_sum.cuh"
#include "../core/warp.cuh"

enum Task {
  kImportance,  // weigh the samples by p / q, and estimate
  kLogProb,     // log p alone
  kGiven,       // estimate from given log weights
};

struct Inputs {
  const void* samples;
  const void *mix_weights, *mix_mus, *mix_stds, *q_mu, *q_std;
  const void* log_weights;
};

struct Shape {
  i64 batches, count, dim, components;  // ..., N, D, K
  i64 gaussians;               // the mixture's, then q if there is one
  i64 batch_stride, sample_stride, dim_stride;
  i64 chunks;
  i64 blocks;       // for each batch going forward, and for all of them going backward
  i64 table_bytes;  // at the start of shared memory, or else of the workspace
  Operand mix_weights, mix_mus, mix_stds, q_mu, q_std, log_weights;
};

template <class Element, int kLanesOfGroup, int kDimsOfLane, int kSamplesOfGroup, bool kIsPacked,
          bool kIsWide>
struct Layout {
  using T = Element;
  static constexpr int kLanes = kLanesOfGroup, kDims = kDimsOfLane, kSamples = kSamplesOfGroup;
  static constexpr bool kPacked = kIsPacked;  // four dimensions a load
  static constexpr bool kWide = kIsWide;      // more than one chunk
  static constexpr int kGroups = kWarp / kLanes;
  static constexpr int kTile = kGroups * kSamples;
  static constexpr int kChunk = kLanes * kDims;

  // Summing over a group leaves each sample's total with one lane, its owner.
  using Owners = Fold<kSamples, 1, kLanes>;
  static constexpr int kOwned = Owners::kKept;

  __device__ static i64 dimension(i64 chunk, int lane_in_group, int e) {
    constexpr int kRun = kPacked ? 4 : 1;
    return chunk * kChunk + (e / kRun * kLanes + lane_in_group) * kRun + e % kRun;
  }

  __device__ static i64 chunks(const Shape& shape) { return kWide ? shape.chunks : 1; }
};

// The Gaussians' parameters in the order in which lanes read them.
template <class L>
struct Table {
  struct alignas(16) Terms {
    float mu[2], precision[2];  // precision is 1 / std; both are 0 past the last dimension
  };
  struct alignas(8) Constants {
    float log_scale;   // -Σ log std - D/2 · log 2π
    float log_weight;  // of the mixture
  };

  Terms* terms;
  Constants* constants;
  int terms_of_gaussian;

  __device__ Table(void* memory, const Shape& shape)
      : terms(static_cast<Terms*>(memory)), terms_of_gaussian(L::chunks(shape) * L::kChunk / 2) {
    constants = reinterpret_cast<Constants*>(terms + shape.gaussians * terms_of_gaussian);
  }

  // Terms [i · kLanes] have the lane's dimensions 2i and 2i + 1.
  __device__ const Terms* of(int k, i64 chunk, int lane_in_group) const {
    return terms + i64(k) * terms_of_gaussian + chunk * (L::kChunk / 2) + lane_in_group;
  }

  // Each of `warps` warps fills in whole Gaussians.
  __device__ void fill(const Inputs& in, const Shape& shape, int warp, int warps) const {
    constexpr float kHalfLog2Pi = 0.9189385332046727f;
    const int lane = threadIdx.x % kWarp;
    for (i64 k = warp; k < shape.gaussians; k += warps) {
      const bool is_q = k == shape.components;
      float log_scale = 0.0f;
      NO_UNROLL for (int i = lane; i < 2 * terms_of_gaussian; i += kWarp) {
        const int e = i / 2 / L::kLanes % (L::kDims / 2) * 2 + i % 2;
        const i64 d = L::dimension(i / L::kChunk, i / 2 % L::kLanes, e);
        float mu = 0.0f, precision = 0.0f;
        if (d < shape.dim) {
          mu = is_q ? shape.q_mu.load(in.q_mu, 0, d) : shape.mix_mus.load(in.mix_mus, k, d);
          const float std =
              is_q ? shape.q_std.load(in.q_std, 0, d) : shape.mix_stds.load(in.mix_stds, k, d);
          precision = 1.0f / std;
          log_scale -= logf(std) + kHalfLog2Pi;
        }
        Terms& pair = terms[k * terms_of_gaussian + i / 2];
        pair.mu[i % 2] = mu;
        pair.precision[i % 2] = precision;
      }
      log_scale = warp_reduce(log_scale);
      const float weight = is_q ? 1.0f : shape.mix_weights.load(in.mix_weights, 0, k);
      if (lane == 0) constants[k] = {log_scale, logf(weight)};
    }
  }
};

// Every block fills a table of its own if that fits in shared memory; `tabulate` fills any other.
template <class L, bool kShared>
__device__ Table<L> open_table(const Inputs& in, const Shape& shape, char* workspace) {
  const Table<L> table(kShared ? ptx::shared_memory<char>() : workspace, shape);
  if constexpr (kShared) {
    table.fill(in, shape, threadIdx.x / kWarp, blockDim.x / kWarp);
    __syncthreads();
  }
  return table;
}

template <class L, class Tensors>
__global__ void tabulate(const Tensors tensors, const Shape shape) {
  Table<L>(tensors.workspace, shape).fill(tensors.in, shape, blockIdx.x, gridDim.x);
}

template <class L>
struct SampleTile {
  using T = typename L::T;
  using Owners = typename L::Owners;

  const Shape& shape;
  const T* batch;
  const i64 first;  // sample
  const int lane = threadIdx.x % kWarp;
  const int lane_in_group = lane % L::kLanes;
  float x[L::kSamples][L::kDims];  // 0 past the last sample or dimension

  __device__ SampleTile(const Inputs& in, const Shape& shape, i64 batch_index, i64 first)
      : shape(shape),
        batch(static_cast<const T*>(in.samples) + batch_index * shape.batch_stride),
        first(first) {
    if constexpr (!L::kWide) load(0);
  }

  __device__ i64 sample(int s) const { return first + s * L::kGroups + lane / L::kLanes; }
  __device__ i64 owned_sample(int o) const { return sample(Owners::first(lane) + o); }
  __device__ i64 dimension(i64 chunk, int e) const { return L::dimension(chunk, lane_in_group, e); }

  // The value that the owner of sample s has for it.
  __device__ float from_owner(const float (&owned)[L::kOwned], int s) const {
    if constexpr (L::kLanes == 1) return owned[s];
    return __shfl_sync(kAllLanes, owned[s % L::kOwned], Owners::holder(s), L::kLanes);
  }

  // Calls visit(chunk) with x holding each chunk in turn.
  template <class Visit>
  __device__ void for_each_chunk(Visit visit) {
    if constexpr (L::kWide) {
      NO_UNROLL for (i64 chunk = 0; chunk < shape.chunks; ++chunk) {
        load(chunk);
        visit(chunk);
      }
    } else {
      visit(0);
    }
  }

  // The owned samples' log-density under Gaussian k. The difference x - mu comes first: folded into
  // the product, it would cancel where the means lie far from the origin.
  __device__ void log_density(const Table<L>& table, int k, float (&owned)[L::kOwned]) {
    float squares[L::kSamples] = {};
    for_each_chunk([&](i64 chunk) {
      const auto* const terms = table.of(k, chunk, lane_in_group);
      UNROLL for (int i = 0; i < L::kDims / 2; ++i) {
        const auto pair = terms[i * L::kLanes];
        UNROLL for (int j = 0; j < 2; ++j) {
          UNROLL for (int s = 0; s < L::kSamples; ++s) {
            const float z = (x[s][2 * i + j] - pair.mu[j]) * pair.precision[j];
            squares[s] = fmaf(z, z, squares[s]);
          }
        }
      }
    });
    Owners::reduce(squares, lane);
    const float log_scale = table.constants[k].log_scale;
    UNROLL for (int o = 0; o < L::kOwned; ++o) owned[o] = fmaf(-0.5f, squares[o], log_scale);
  }

  // log p of the owned samples. note(k, densities) sees each component's on the way.
  template <class Note>
  __device__ void log_prob(const Table<L>& table, float (&owned)[L::kOwned], Note note) {
    ExpSum sums[L::kOwned];
    NO_UNROLL for (int k = 0; k < int(shape.components); ++k) {
      log_density(table, k, owned);
      note(k, owned);
      const float log_weight = table.constants[k].log_weight;
      UNROLL for (int o = 0; o < L::kOwned; ++o) sums[o].add(owned[o] + log_weight);
    }
    UNROLL for (int o = 0; o < L::kOwned; ++o) owned[o] = sums[o].log();
  }

  // The owned samples' log weights, -inf past the last sample. `log_p` is from log_prob.
  template <Task kTask>
  __device__ void log_weights(const Table<L>& table, const Inputs& in, i64 batch_index,
                              const float (&log_p)[L::kOwned], float (&owned)[L::kOwned]) {
    if constexpr (kTask == kImportance) log_density(table, shape.components, owned);
    UNROLL for (int o = 0; o < L::kOwned; ++o) {
      const i64 n = owned_sample(o);
      if (n >= shape.count) {
        owned[o] = -kInfinity;
      } else if constexpr (kTask == kImportance) {
        owned[o] = log_p[o] - owned[o];
      } else {
        owned[o] = shape.log_weights.load(in.log_weights, batch_index, n);
      }
    }
  }

 private:
  __device__ void load(i64 chunk) {
    UNROLL for (int s = 0; s < L::kSamples; ++s) {
      const T* const row = batch + sample(s) * shape.sample_stride;
      const int dim = sample(s) < shape.count ? min(shape.dim - chunk * L::kChunk, i64(L::kChunk)) : 0;
      if constexpr (L::kPacked) {
        UNROLL for (int e = 0; e < L::kDims; e += 4) {
          auto pack = Pack<T, 4>::filled(0.0f);
          if (int(dimension(0, e)) < dim) pack = Pack<T, 4>::load(row + dimension(chunk, e));
          UNROLL for (int i = 0; i < 4; ++i) x[s][e + i] = pack[i];
        }
      } else {
        UNROLL for (int e = 0; e < L::kDims; ++e) {
          T element = {};
          if (int(dimension(0, e)) < dim) element = row[dimension(chunk, e) * shape.dim_stride];
          x[s][e] = to_float(element);
        }
      }
    }
  }
};

#endif
