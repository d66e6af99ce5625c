// A warp's tile of samples, held in registers, and its log-density under a diagonal Gaussian.
//
// kLanes neighbouring lanes form a lane group that shares kSamples samples; each lane holds kDims
// dimensions of each. A Gaussian's parameters are then read once for kSamples samples, and cost
// two or three instructions a term. Samples wider than kLanes · kDims are walked chunk by chunk.
#pragma once

#include "arguments.cuh"

struct Shape : Problem {
  i64 chunks;
  i64 blocks;         // for each batch going forward, and for each mixture going backward
  i64 first_mixture;  // of a launch going backward
  i64 table_bytes;    // at the start of shared memory, or else of the workspace for each mixture
  i64 sums_at, log_weights_at;  // in the workspace, in bytes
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

  // Summing over a lane group leaves each sample's total with one lane, its owner.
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
  // Two dimensions of z = (x - mu) / std. Both fields are 0 past the last dimension.
  struct alignas(16) Terms {
    float shift[2], precision[2];

    // Folded, shift is -mu / std and z takes one instruction. That cancels where mu is far out, so
    // such a Gaussian keeps shift = mu.
    template <bool kFolded>
    __device__ float z(float x, int j) const {
      return kFolded ? fmaf(x, precision[j], shift[j]) : (x - shift[j]) * precision[j];
    }
  };
  struct alignas(16) Constants {
    float log_scale;   // -Σ log std - D/2 · log 2π
    float log_weight;  // in the mixture
    int folded;
    int centred;  // whether any dimension's centre is not 0
  };

  Terms* terms;
  Constants* constants;
  float* centres;
  int terms_of_gaussian;
  int paired = 0;  // all the components if all are folded, and otherwise none

  __device__ Table(void* memory, const Shape& shape)
      : terms(static_cast<Terms*>(memory)), terms_of_gaussian(L::chunks(shape) * L::kChunk / 2) {
    constants = reinterpret_cast<Constants*>(terms + shape.gaussians * terms_of_gaussian);
    centres = reinterpret_cast<float*>(constants + shape.gaussians);
  }

  // Terms [i · kLanes] have the lane's dimensions 2i and 2i + 1.
  __device__ const Terms* of(int k, i64 chunk, int lane_in_group) const {
    return terms + i64(k) * terms_of_gaussian + chunk * (L::kChunk / 2) + lane_in_group;
  }

  // Each of `warps` warps fills in whole Gaussians.
  __device__ void fill(const Inputs& in, const Shape& shape, int warp, int warps) const {
    const int lane = threadIdx.x % kWarp;
    NO_UNROLL for (i64 k = warp; k < shape.gaussians; k += warps) {
      const bool is_q = k == shape.components;
      const float weight = shape.weight(in, k);
      Terms* const ours = terms + k * terms_of_gaussian;
      float log_scale = 0.0f;
      bool far = false, centred = false;
      NO_UNROLL for (int i = lane; i < 2 * terms_of_gaussian; i += kWarp) {
        const int e = i / 2 / L::kLanes % (L::kDims / 2) * 2 + i % 2;
        const i64 d = L::dimension(i / L::kChunk, i / 2 % L::kLanes, e);
        const i64 column = min(d, shape.dim - 1);
        const float mu = shape.mu(in, k, column), std = shape.std(in, k, column);
        const float centre = centre_of(in, shape, d);
        ours[i / 2].shift[i % 2] = d < shape.dim ? mu - centre : 0.0f;
        ours[i / 2].precision[i % 2] = d < shape.dim ? 1.0f / std : 0.0f;
        if (is_q) centres[d] = centre;
        if (d >= shape.dim) continue;
        log_scale -= logf(std) + kHalfLog2Pi;
        far |= !(fabsf(mu - centre) <= kFar * std);
        centred |= centre != 0.0f;
      }
      const bool folded = !__any_sync(kAllLanes, far);
      NO_UNROLL for (int i = lane; folded && i < 2 * terms_of_gaussian; i += kWarp) {
        ours[i / 2].shift[i % 2] *= -ours[i / 2].precision[i % 2];
      }
      const Constants found = {warp_reduce(log_scale), logf(weight), folded,
                               __any_sync(kAllLanes, centred)};
      if (lane == 0) constants[k] = found;
    }
  }
};

// Every block fills a table of its own if that fits in shared memory; `tabulate` fills any other.
template <class L, bool kShared>
__device__ Table<L> open_table(const Inputs& in, const Shape& shape, i64 mixture) {
  char* const tabulated = in.workspace + mixture * shape.table_bytes;
  Table<L> table(kShared ? ptx::shared_memory<char>() : tabulated, shape);
  if constexpr (kShared) {
    table.fill(shape.select(in, mixture), shape, threadIdx.x / kWarp, blockDim.x / kWarp);
    __syncthreads();
  }
  bool unfolded = false;
  for (int k = threadIdx.x % kWarp; k < shape.components; k += kWarp)
    unfolded |= !table.constants[k].folded;
  if (!__any_sync(kAllLanes, unfolded)) table.paired = shape.components;
  return table;
}

template <class L>
__global__ void tabulate(const Inputs in, const Shape shape) {
  const i64 mixture = blockIdx.x / shape.gaussians, k = blockIdx.x % shape.gaussians;
  const Table<L> table(in.workspace + mixture * shape.table_bytes, shape);
  table.fill(shape.select(in, mixture), shape, k, shape.gaussians);
}

// The forward and the backward pass get the same bits from a tile, whatever their kSamples. Were
// one sample to hold nearly all the weight, any difference would swamp its gradient.
template <class L>
struct SampleTile {
  using T = typename L::T;
  using Owners = typename L::Owners;

  const Shape& shape;
  const Table<L>& table;
  const bool centred;
  const T* batch;
  const i64 first;  // sample
  const int lane = threadIdx.x % kWarp;
  const int lane_in_group = lane % L::kLanes;
  float x[L::kSamples][L::kDims];  // from the centre; 0 past the last dimension

  __device__ SampleTile(const Inputs& in, const Shape& shape, const Table<L>& table,
                        i64 batch_index, i64 first)
      : shape(shape),
        table(table),
        centred(in.q_mu && table.constants[shape.components].centred),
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

  // The owned samples' log-density under Gaussian k.
  template <bool kKnownFolded = false>
  __device__ void log_density(int k, float (&owned)[L::kOwned]) {
    const auto constants = table.constants[k];
    float squares[L::kSamples] = {};
    for_each_chunk([&](i64 chunk) {
      if (kKnownFolded || constants.folded) {
        add_squares<true>(table.of(k, chunk, lane_in_group), squares);
      } else {
        add_squares<false>(table.of(k, chunk, lane_in_group), squares);
      }
    });
    Owners::reduce(squares, lane);
    UNROLL for (int o = 0; o < L::kOwned; ++o) {
      owned[o] = fmaf(-0.5f, squares[o], constants.log_scale);
    }
  }

  // log p of the owned samples. note(k, densities) sees each component's on the way.
  template <class Note>
  __device__ void log_prob(float (&owned)[L::kOwned], Note note) {
    ExpSum sums[L::kOwned];
    int k = 0;
    // With no branch between two components, one's sums across lanes hide behind the other's terms.
    NO_UNROLL for (; !L::kWide && k + 1 < table.paired; k += 2) {
      float next[L::kOwned];
      log_density<true>(k, owned);
      log_density<true>(k + 1, next);
      note(k, owned);
      note(k + 1, next);
      UNROLL for (int o = 0; o < L::kOwned; ++o) {
        const float terms[] = {owned[o] + table.constants[k].log_weight,
                               next[o] + table.constants[k + 1].log_weight};
        sums[o].template add<2>([&](int i) { return terms[i]; });
      }
    }
    NO_UNROLL for (; k < int(shape.components); ++k) {
      log_density(k, owned);
      note(k, owned);
      const float log_weight = table.constants[k].log_weight;
      UNROLL for (int o = 0; o < L::kOwned; ++o) {
        sums[o].template add<1>([&](int) { return owned[o] + log_weight; });
      }
    }
    UNROLL for (int o = 0; o < L::kOwned; ++o) owned[o] = sums[o].log();
  }

  // The owned samples' log weights, -inf past the last sample. `log_p` is from log_prob.
  template <Task kTask>
  __device__ void log_weights(const Inputs& in, i64 batch_index, const float (&log_p)[L::kOwned],
                              float (&owned)[L::kOwned]) {
    if constexpr (kTask == kImportance) log_density(shape.components, owned);
    UNROLL for (int o = 0; o < L::kOwned; ++o) {
      const i64 n = owned_sample(o);
      if (n >= shape.count) {
        owned[o] = -kInfinity;
      } else if constexpr (kTask == kImportance) {
        owned[o] = log_p[o] - owned[o];
      } else if (in.log_weights) {
        owned[o] = shape.log_weights.load(in.log_weights, batch_index, n);
      } else {  // The tiled kernels have left them.
        const auto* const left = reinterpret_cast<float*>(in.workspace + shape.log_weights_at);
        owned[o] = left[batch_index * shape.count + n];
      }
    }
  }

 private:
  template <bool kFolded>
  __device__ void add_squares(const typename Table<L>::Terms* terms,
                              float (&squares)[L::kSamples]) const {
    UNROLL for (int i = 0; i < L::kDims / 2; ++i) {
      const auto pair = terms[i * L::kLanes];
      UNROLL for (int j = 0; j < 2; ++j) {
        UNROLL for (int s = 0; s < L::kSamples; ++s) {
          const float z = pair.template z<kFolded>(x[s][2 * i + j], j);
          squares[s] = fmaf(z, z, squares[s]);
        }
      }
    }
  }

  __device__ void load(i64 chunk) {
    UNROLL for (int s = 0; s < L::kSamples; ++s) {
      const T* const row = batch + sample(s) * shape.sample_stride;
      const int dim =
          sample(s) < shape.count ? min(shape.dim - chunk * L::kChunk, i64(L::kChunk)) : 0;
      if constexpr (L::kPacked) {
        UNROLL for (int e = 0; e < L::kDims; e += 4) {
          auto vec = Vec<T, 4>::filled(0.0f);
          if (int(dimension(0, e)) < dim) vec = Vec<T, 4>::load(row + dimension(chunk, e));
          UNROLL for (int i = 0; i < 4; ++i) x[s][e + i] = vec[i];
        }
      } else {
        UNROLL for (int e = 0; e < L::kDims; ++e) {
          T element = {};
          if (int(dimension(0, e)) < dim) element = row[dimension(chunk, e) * shape.dim_stride];
          x[s][e] = to_float(element);
        }
      }
    }
    if (!centred) return;
    UNROLL for (int e = 0; e < L::kDims; ++e) {
      const float centre = table.centres[dimension(chunk, e)];
      UNROLL for (int s = 0; s < L::kSamples; ++s) x[s][e] -= centre;
    }
  }
};
