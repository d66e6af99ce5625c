// One more pass over the samples, which recomputes their weights from the saved (top, Σw).
//
// With normalised weights w, a sample's log weight has the gradient
//   a = w · (dmean · (x - mean) + 2 · dess · ess · (1 - w · ess) + dlog_evidence).
// Gaussian k takes the share c = a · weight_k · N_k(x) / p(x) of it, and q takes c = -a. Then, with
// z = (x - mu) / std:
//   dx = w · dmean - Σ_k c · z / std      dmu  = Σ_x c · z / std
//   dweight = Σ_x a · N_k(x) / p(x)       dstd = Σ_x c · (z² - 1) / std
//
// Each warp adds the parameters' sums into memory of its own, and a second launch adds the warps'
// in a fixed order, so the result is the same on every run.
#include "samples.cuh"

using Tensors = BackwardTensors;

constexpr int kWarpsOfBlock = 4;

// For each Gaussian: Σ c·z and Σ c·(z² - 1) of each dimension, dweight, and then room for its
// log-density of the current tile.
template <class L>
struct WarpSums {
  static constexpr int kDensities = L::kOwned * kWarp;
  float* first;
  i64 sums;

  __device__ WarpSums(char* workspace, const Shape& shape, i64 warp) : sums(2 * shape.dim + 1) {
    first = reinterpret_cast<float*>(workspace + shape.sums_at) +
            warp * shape.gaussians * (sums + kDensities);
  }

  __device__ float* of(i64 k) const { return first + k * (sums + kDensities); }
  __device__ float& density(int k, int o) const {
    return of(k)[sums + o * kWarp + threadIdx.x % kWarp];
  }
};

// a and w of the owned samples.
template <class L, Task kTask>
__device__ void weigh(const Tensors& tensors, SampleTile<L>& tile, i64 batch,
                      const float (&log_p)[L::kOwned], float (&a)[L::kOwned],
                      float (&w)[L::kOwned]) {
  float log_weights[L::kOwned], pull[L::kSamples] = {};
  tile.template log_weights<kTask>(tensors.in, batch, log_p, log_weights);
  const EstimateGradient estimate(tensors, tile.shape, batch);
  if (tensors.grad_mean) {
    tile.for_each_chunk([&](i64 chunk) {
      UNROLL for (int e = 0; e < L::kDims; ++e) {
        const i64 d = tile.dimension(chunk, e), at = batch * tile.shape.dim + d;
        const float dmean = d < tile.shape.dim ? __ldg(tensors.grad_mean + at) : 0.0f;
        const float mean = d < tile.shape.dim ? __ldg(estimate.kept + 2 + d) : 0.0f;
        UNROLL for (int s = 0; s < L::kSamples; ++s) pull[s] += dmean * (tile.x[s][e] - mean);
      }
    });
    L::Owners::reduce(pull, tile.lane);
  }
  UNROLL for (int o = 0; o < L::kOwned; ++o) estimate.weigh(log_weights[o], pull[o], w[o], a[o]);
}

// Gaussian k's part of dx, and its parameters' sums, for the chunk in the tile.
template <class L>
__device__ void through_gaussian(const SampleTile<L>& tile, int k, i64 chunk,
                                 const float (&shares)[L::kOwned], float* warp_sums,
                                 float (&dx)[L::kSamples][L::kDims]) {
  float c[L::kSamples], all_c = 0.0f;
  UNROLL for (int s = 0; s < L::kSamples; ++s) all_c += c[s] = tile.from_owner(shares, s);
  float sums[2 * L::kDims];
  const auto* const terms = tile.table.of(k, chunk, tile.lane_in_group);
  const bool folded = tile.table.constants[k].folded;
  UNROLL for (int e = 0; e < L::kDims; ++e) {
    const auto pair = terms[e / 2 * L::kLanes];
    const float shift = pair.shift[e % 2], precision = pair.precision[e % 2];
    const float before = folded ? 0.0f : shift, after = folded ? shift : 0.0f;
    float first = 0.0f, second = -all_c;
    UNROLL for (int s = 0; s < L::kSamples; ++s) {
      const float z = fmaf(tile.x[s][e] - before, precision, after), cz = c[s] * z;
      first += cz;
      second = fmaf(cz, z, second);
      dx[s][e] = fmaf(-cz, precision, dx[s][e]);
    }
    sums[2 * e] = first;
    sums[2 * e + 1] = second;
  }
  if (!warp_sums) return;
  using Groups = Fold<2 * L::kDims, L::kLanes, kWarp>;
  Groups::reduce(sums, tile.lane);
  UNROLL for (int i = 0; i < Groups::kKept; ++i) {
    const int at = Groups::first(tile.lane) + i;
    const i64 d = tile.dimension(chunk, at / 2);
    // One lane owns the address. An atomic only spares it the wait for the old value.
    if (Groups::leads(tile.lane) && d < tile.shape.dim)
      atomicAdd(warp_sums + 2 * d + at % 2, sums[i]);
  }
}

template <class L>
__device__ void store_gradient(typename L::T* batch, const SampleTile<L>& tile, i64 chunk,
                               const float (&dx)[L::kSamples][L::kDims]) {
  using T = typename L::T;
  UNROLL for (int s = 0; s < L::kSamples; ++s) {
    UNROLL for (int e = 0; e < L::kDims; e += L::kPacked ? 4 : 1) {
      const i64 d = tile.dimension(chunk, e);
      if (tile.sample(s) >= tile.shape.count || d >= tile.shape.dim) continue;
      T* const to = batch + tile.sample(s) * tile.shape.dim + d;
      if constexpr (L::kPacked) {
        Vec<T, 4>::of([&](int i) { return dx[s][e + i]; }).store(to);
      } else {
        *to = from_float<T>(dx[s][e]);
      }
    }
  }
}

template <class L, Task kTask, bool kSharedTable, bool kParameters>
__global__ void __launch_bounds__(kWarpsOfBlock* kWarp, 2)
    backward(const Tensors tensors, const Shape shape) {
  const i64 mixture = shape.first_mixture + blockIdx.x / u32(shape.blocks);
  const auto table = open_table<L, kSharedTable>(tensors.in, shape, mixture);
  const i64 warp = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  const WarpSums<L> ours(tensors.in.workspace, shape, warp);
  if constexpr (kParameters) {
    for (i64 k = 0; k < shape.gaussians; ++k) {
      for (i64 i = threadIdx.x % kWarp; i < ours.sums; i += kWarp) ours.of(k)[i] = 0.0f;
    }
    __syncwarp();
  }

  const i64 tiles = (shape.count + L::kTile - 1) / L::kTile;
  const u32 warps = shape.blocks * (blockDim.x / kWarp);  // of the mixture
  const i64 end = (shape.mixtures > 1 ? mixture + 1 : shape.batches) * tiles;
  for (i64 index = mixture * tiles + u32(warp) % warps; index < end; index += warps) {
    const i64 batch = index / tiles;
    SampleTile<L> tile(tensors.in, shape, table, batch, (index - batch * tiles) * L::kTile);
    const bool leads = L::Owners::leads(tile.lane);
    float log_p[L::kOwned] = {}, a[L::kOwned], w[L::kOwned] = {};
    if constexpr (kTask != kGiven) {
      tile.log_prob(log_p, [&](int k, const float* densities) {
        UNROLL for (int o = 0; o < L::kOwned; ++o) ours.density(k, o) = densities[o];
      });
    }
    if constexpr (kTask != kLogProb) weigh<L, kTask>(tensors, tile, batch, log_p, a, w);
    UNROLL for (int o = 0; o < L::kOwned; ++o) {
      const i64 n = tile.owned_sample(o), at = batch * shape.count + n;
      if constexpr (kTask == kLogProb) a[o] = n < shape.count ? tensors.grad_log_prob[at] : 0.0f;
      if (kTask == kGiven && tensors.grad_log_weights && leads && n < shape.count) {
        Operand{shape.log_weights.type, 0, 1}.store(tensors.grad_log_weights, 0, at, a[o]);
      }
    }

    tile.for_each_chunk([&](i64 chunk) {
      float dx[L::kSamples][L::kDims] = {};
      if (tensors.grad_mean) {
        UNROLL for (int s = 0; s < L::kSamples; ++s) {
          const float weight = tile.from_owner(w, s);
          UNROLL for (int e = 0; e < L::kDims; ++e) {
            const i64 d = tile.dimension(chunk, e);
            if (d < shape.dim) dx[s][e] = weight * __ldg(tensors.grad_mean + batch * shape.dim + d);
          }
        }
      }
      float next_densities[L::kOwned] = {};
      const auto fetch_densities = [&](int k) {
        UNROLL for (int o = 0; o < L::kOwned; ++o) {
          if (k < shape.components) next_densities[o] = ours.density(k, o);
        }
      };
      fetch_densities(0);
      NO_UNROLL for (int k = 0; kTask != kGiven && k < int(shape.gaussians); ++k) {
        float shares[L::kOwned], dweight = 0.0f;
        UNROLL for (int o = 0; o < L::kOwned; ++o) {
          shares[o] = -a[o];
          if (k == shape.components) continue;
          // Without its weight, so that a weight of 0 has a gradient too.
          const float ratio = log_p[o] == -kInfinity ? -kInfinity : next_densities[o] - log_p[o];
          shares[o] = a[o] * fast_exp(ratio + table.constants[k].log_weight);
          if (leads)
            dweight += a[o] * fast_exp(ratio > kLargestLogRatio ? kLargestLogRatio : ratio);
        }
        fetch_densities(k + 1);
        through_gaussian(tile, k, chunk, shares, kParameters ? ours.of(k) : nullptr, dx);
        if (kParameters && chunk == 0) {
          dweight = warp_reduce(dweight);
          if (tile.lane == 0) atomicAdd(ours.of(k) + 2 * shape.dim, dweight);
        }
      }
      if (auto* const to = static_cast<typename L::T*>(tensors.grad_samples)) {
        store_gradient(to + batch * shape.count * shape.dim, tile, chunk, dx);
      }
    });
  }
}

// threadIdx.x picks one of the sums, and threadIdx.y the warps whose parts it adds. Here
// shape.blocks counts a mixture's warps.
template <class L>
__global__ void add_warp_sums(const Tensors tensors, const Shape shape) {
  const i64 sums = 2 * shape.dim + 1;
  const u32 blocks = (shape.gaussians * sums + blockDim.x - 1) / blockDim.x;  // of a mixture
  const i64 place = blockIdx.x / blocks,
            index = i64(blockIdx.x % blocks) * blockDim.x + threadIdx.x;
  const i64 k = index / sums, i = index % sums, d = i / 2;
  double total = 0.0;
  _Pragma("unroll 8") for (i64 warp = threadIdx.y; warp < shape.blocks; warp += blockDim.y) {
    const WarpSums<L> theirs(tensors.in.workspace, shape, place * shape.blocks + warp);
    if (k < shape.gaussians) total += theirs.of(k)[i];
  }
  double* const totals = ptx::shared_memory<double>() + threadIdx.x;
  totals[threadIdx.y * blockDim.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || k >= shape.gaussians) return;
  for (int part = 1; part < blockDim.y; ++part) total += totals[part * blockDim.x];

  const i64 mixture = shape.first_mixture + place;
  if (d == shape.dim) return shape.store_dweight(tensors, mixture, k, total);
  total /= shape.std(shape.select(tensors.in, mixture), k, d);
  if (i % 2 == 0) shape.store_dmu(tensors, mixture, k, d, total);
  if (i % 2 == 1) shape.store_dstd(tensors, mixture, k, d, total);
}
