// One pass over the samples. With w = exp(log weight - top), each warp keeps a running
// (top, Σw, Σw², Σw·x). Such partial estimates merge associatively: the warps' in shared memory,
// then the blocks' in a second launch if there are several.
#include "samples.cuh"

using Tensors = ForwardTensors;

// In memory a partial estimate is top, Σw and Σw², then Σw·x for each dimension.
constexpr int kScalars = 3;

// One dimension of an estimate.
struct Moments {
  float top = -kLargest, sum = 0.0f, squares = 0.0f, moment = 0.0f;

  // Merges `count` partial estimates, shared among kLanes lanes.
  template <int kLanes>
  __device__ static Moments merged(const float* partials, int count, const Shape& shape, i64 d) {
    const i64 pitch = kScalars + shape.dim;
    const int first = threadIdx.x % kLanes;
    Moments m;
    for (int i = first; i < count; i += kLanes) m.top = fmaxf(m.top, partials[i * pitch]);
    m.top = warp_reduce(m.top, Max{}, 1, kLanes);
    for (int i = first; i < count; i += kLanes) {
      const float* const partial = partials + i * pitch;
      const float shrink = fast_exp(partial[0] - m.top);
      m.sum += partial[1] * shrink;
      m.squares += partial[2] * shrink * shrink;
      m.moment += partial[kScalars + d] * shrink;
    }
    const auto total = [](float value) { return warp_reduce(value, Sum{}, 1, kLanes); };
    return {m.top, total(m.sum), total(m.squares), total(m.moment)};
  }

  __device__ void store_scalars(float* partial) const {
    partial[0] = top;
    partial[1] = sum;
    partial[2] = squares;
  }

  __device__ void finish(const Tensors& tensors, const Shape& shape, i64 batch, i64 d) const {
    const float centre = centre_of(shape.select(tensors.in, batch), shape, d);
    tensors.mean[batch * shape.dim + d] = centre + moment / sum;
    if (d == 0) {
      tensors.ess[batch] = sum == 0.0f ? 0.0f : sum / squares * sum;
      tensors.log_evidence[batch] = top + logf(sum / float(shape.count));
    }
    if (!tensors.normalizer) return;
    float* const kept = tensors.normalizer + batch * (2 + shape.dim);
    kept[2 + d] = moment / sum;
    if (d == 0) kept[0] = top, kept[1] = sum;
  }
};

__device__ inline float* block_partial(const Tensors& tensors, const Shape& shape, i64 block) {
  return reinterpret_cast<float*>(tensors.in.workspace + shape.sums_at) +
         block * (kScalars + shape.dim);
}

// A warp's running estimate. A wide one has too many moments for registers, and keeps them in
// `partial`, where each is only ever touched by one lane.
template <class L>
struct WarpEstimate {
  float* partial;
  ExpSum weights;  // its top is the same in all lanes
  float squares = 0.0f;
  float moments[L::kDims] = {};
  bool started = false;

  __device__ void add(SampleTile<L>& tile, float (&log_weights)[L::kOwned]) {
    float top = -kInfinity;
    UNROLL for (float log_weight : log_weights) top = fmaxf(top, log_weight);
    const float shrink = weights.raise(warp_reduce(top, Max{}));
    squares *= shrink * shrink;

    float owned[L::kOwned], w[L::kSamples];
    UNROLL for (int o = 0; o < L::kOwned; ++o) {
      const float weight = fast_exp(log_weights[o] - weights.top);
      weights.sum += weight;
      squares += weight * weight;
      // A negative mark, since a sample of no weight adds nothing even if its value is NaN.
      owned[o] = log_weights[o] == -kInfinity ? -1.0f : weight;
    }
    UNROLL for (int s = 0; s < L::kSamples; ++s) w[s] = tile.from_owner(owned, s);

    tile.for_each_chunk([&](i64 chunk) {
      UNROLL for (int e = 0; e < L::kDims; ++e) {
        const i64 d = tile.dimension(chunk, e);
        const bool in_memory = L::kWide && d < tile.shape.dim;
        if (in_memory) moments[e] = started ? partial[kScalars + d] : 0.0f;
        moments[e] *= shrink;
        UNROLL for (int s = 0; s < L::kSamples; ++s) {
          if (w[s] != -1.0f) moments[e] = fmaf(w[s], tile.x[s][e], moments[e]);
        }
        if (in_memory) partial[kScalars + d] = moments[e];
      }
    });
    started = true;
  }

  __device__ void publish(const Shape& shape) {
    const int lane = threadIdx.x % kWarp;
    const auto total = [&](float value) {
      return warp_reduce(L::Owners::leads(lane) ? value : 0.0f);
    };
    const Moments scalars = {weights.top, total(weights.sum), total(squares)};
    if (lane == 0) scalars.store_scalars(partial);
    if constexpr (!L::kWide) {
      using Groups = Fold<L::kDims, L::kLanes, kWarp>;
      Groups::reduce(moments, lane);
      UNROLL for (int i = 0; i < Groups::kKept; ++i) {
        const i64 d = L::dimension(0, lane % L::kLanes, Groups::first(lane) + i);
        if (Groups::leads(lane) && d < shape.dim) partial[kScalars + d] = moments[i];
      }
    }
  }
};

// A wide layout runs one warp in a block, and every block has at least one tile.
template <class L, Task kTask, bool kSharedTable>
__global__ void __launch_bounds__(512) forward(const Tensors tensors, const Shape shape) {
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const i64 batch = blockIdx.x / u32(shape.blocks), block = blockIdx.x % u32(shape.blocks);
  const auto table = open_table<L, kSharedTable>(tensors.in, shape, shape.mixtures > 1 ? batch : 0);
  float* const ours = block_partial(tensors, shape, blockIdx.x);
  float* const of_warps = ptx::shared_memory<float>() + (kSharedTable ? shape.table_bytes / 4 : 0);
  WarpEstimate<L> estimate = {L::kWide ? ours : of_warps + warp * (kScalars + shape.dim)};

  const i64 step = shape.blocks * warps * L::kTile;
  for (i64 first = (block * warps + warp) * L::kTile; first < shape.count; first += step) {
    SampleTile<L> tile(tensors.in, shape, table, batch, first);
    float log_p[L::kOwned] = {}, log_weights[L::kOwned];
    if constexpr (kTask != kGiven) tile.log_prob(log_p, [](int, const float*) {});
    if constexpr (kTask == kLogProb) {
      UNROLL for (int o = 0; o < L::kOwned; ++o) {
        const i64 n = tile.owned_sample(o);
        if (n < shape.count && L::Owners::leads(tile.lane)) {
          tensors.log_prob[batch * shape.count + n] = log_p[o];
        }
      }
    } else {
      tile.template log_weights<kTask>(tensors.in, batch, log_p, log_weights);
      estimate.add(tile, log_weights);
    }
  }

  if constexpr (kTask != kLogProb) estimate.publish(shape);
  if constexpr (kTask != kLogProb && !L::kWide) {
    __syncthreads();
    for (int d = threadIdx.x; d < shape.dim; d += blockDim.x) {
      const auto moments = Moments::merged<1>(of_warps, warps, shape, d);
      if (shape.blocks == 1) {
        moments.finish(tensors, shape, batch, d);
      } else {
        if (d == 0) moments.store_scalars(ours);
        ours[kScalars + d] = moments.moment;
      }
    }
  }
}

// A warp for each batch and dimension.
__global__ void merge_estimates(const Tensors tensors, const Shape shape) {
  const i64 warps = blockDim.x / kWarp, blocks_of_batch = (shape.dim + warps - 1) / warps;
  const i64 batch = blockIdx.x / blocks_of_batch;
  const i64 d = blockIdx.x % blocks_of_batch * warps + threadIdx.x / kWarp;
  if (d >= shape.dim) return;
  const float* const partials = block_partial(tensors, shape, batch * shape.blocks);
  const auto moments = Moments::merged<kWarp>(partials, shape.blocks, shape, d);
  if (threadIdx.x % kWarp == 0) moments.finish(tensors, shape, batch, d);
}
