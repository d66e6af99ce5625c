// The light kernels before, between and after those of products.cu.
#include "chunk.cuh"

__global__ void tabulate_planes(const Inputs all, const Shape shape) {
  const Item item(shape, shape.gaussians);
  const Chunk chunk(all, shape, item.mixture);
  const Inputs in = shape.select(all, chunk.mixture);
  const int k = item.index;
  const float log_weight = logf(shape.weight(in, k)), scale = share_scale(log_weight);
  double log_scale = 0.0;
  int far = 0;
  item.for_each(chunk.dim_pitch, 1, [&](int d) {
    const bool inside = d < shape.dim;
    const float std = shape.std(in, k, inside ? d : 0), precision = inside ? 1.0f / std : 0.0f;
    const float mu = inside ? shape.mu(in, k, d) : 0.0f;
    far += !(fabsf(mu * precision) <= kFar);
    *chunk.mus().at(k, d) = mu;
    *chunk.shifts().at(k, d) = -mu * precision;
    *chunk.precisions().at(k, d) = precision;
    *chunk.variances().at(k, d) = std * std;
    *chunk.curvatures().at(k, d) = scale * precision * precision;
    if (inside) log_scale -= logf(std) + kHalfLog2Pi;
  });
  log_scale = item.sum(log_scale), far = item.sum(far);
  if (!item.leads) return;
  // The last Gaussian fills the padding too.
  for (int i = k; i < (k + 1 < chunk.gaussians ? k + 1 : chunk.gaussian_pitch); ++i) {
    chunk.log_scales()[i] = log_scale;
    chunk.log_weights()[i] = log_weight;
    chunk.far_dims()[i] = far;
  }
}

// One sample's log-densities. Both passes must get the same bits: see ../samples.cuh.
struct Densities {
  const Item item;
  const Chunk chunk;
  const float* const kept;  // the sample's, if the forward pass has left them
  const int components = chunk.shape.components;

  __device__ Densities(const Inputs& in, const Shape& shape, const float* all_kept = nullptr)
      : item(shape, shape.rows),
        chunk(in, shape, item.mixture),
        kept(all_kept ? all_kept + place() : nullptr) {}

  __device__ i64 place() const { return chunk.sample(item.index) * chunk.gaussian_pitch; }

  // Of the four Gaussians from k on.
  __device__ Float4 load(int k) const {
    if (kept) return Float4::load(kept + k);
    Float4 densities = Float4::load(chunk.log_scales() + k);
    NO_UNROLL for (int split = 0; split < chunk.shape.densities.splits; ++split) {
      const Float4 squares = Float4::load(chunk.squares(split).at(item.index, k));
      densities = Float4::of([&](int j) { return fmaf(-0.5f, squares[j], densities[j]); });
    }
    return densities;
  }

  __device__ ExpSum p(float* keep_in = nullptr) const {
    ExpSum sum;
    item.for_each(components, 4, [&](int k) {
      const Float4 densities = load(k), log_weights = Float4::load(chunk.log_weights() + k);
      if (keep_in) densities.store(keep_in + place() + k);
      sum.add<4>(
          [&](int j) { return k + j < components ? densities[j] + log_weights[j] : -kInfinity; });
    });
    return item.sum(sum);
  }

  __device__ float log_q() const {
    float log_q = chunk.log_scales()[components];
    NO_UNROLL for (int split = 0; split < chunk.shape.densities.splits; ++split) {
      log_q = fmaf(-0.5f, *chunk.squares(split).at(item.index, components), log_q);
    }
    return log_q;
  }
};

// log p, or if there is a q, the log weights that ../forward.cu makes an estimate from.
__global__ void mix(const ForwardTensors tensors, const Shape shape) {
  const Densities row(tensors.in, shape);
  const float log_p = row.p(tensors.densities).log();
  if (!row.item.leads) return;
  const i64 n = row.chunk.sample(row.item.index);
  if (tensors.in.q_mu) {
    reinterpret_cast<float*>(tensors.in.workspace + shape.log_weights_at)[n] = log_p - row.log_q();
  } else {
    tensors.log_prob[n] = log_p;
  }
}

template <class S, Task kTask>
__global__ void share(const BackwardTensors tensors, const Shape shape) {
  const Densities row(tensors.in, shape, tensors.densities);
  const Item& item = row.item;
  const Chunk& chunk = row.chunk;
  const ExpSum p = row.p();
  const float log_p = p.log(), log_sum = kLn2 * ptx::log2(p.sum);
  const i64 n = chunk.sample(item.index);
  float a;
  if constexpr (kTask == kLogProb) {
    a = tensors.grad_log_prob[n];
  } else {
    const i64 batch = n / shape.count;
    const Inputs in = shape.select(tensors.in, batch);
    const EstimateGradient estimate(tensors, shape, batch);
    float pull = 0.0f, w;
    item.for_each(tensors.grad_mean ? shape.dim : 0, 4, [&](int first) {
      const auto x = S(in, chunk).load(item.index, first);
      UNROLL for (int j = 0, d = first; j < 4; ++j, ++d) {
        if (d >= shape.dim) continue;
        const float from_mean = x[j] - centre_of(in, shape, d) - estimate.kept[2 + d];
        pull += tensors.grad_mean[batch * shape.dim + d] * from_mean;
      }
    });
    // One thread reads log q, and has done so before the sum lets another overwrite it.
    const float log_q = item.sum(item.leads ? row.log_q() : 0.0f);
    estimate.weigh(log_p - log_q, item.sum(pull), w, a);
    if (item.leads) chunk.weights()[item.index] = w;
  }

  item.for_each(chunk.gaussians, 4, [&](int k) {
    const Float4 densities = row.load(k), log_weights = Float4::load(chunk.log_weights() + k);
    float shares[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      float ratio = log_p == -kInfinity ? -kInfinity : densities[j] - log_p;
      if (log_weights[j] == -kInfinity && ratio > kLargestLogRatio) ratio = kLargestLogRatio;
      // With the very terms of the sum, the shares add up to 1 however log p was rounded. dx needs
      // that, since it is a small difference between their slopes and q's.
      const bool usual = log_weights[j] >= kLeastLogWeight && log_p != -kInfinity;
      const float log_share = densities[j] + log_weights[j] - p.top - log_sum;
      shares[j] = a * fast_exp(usual ? log_share : ratio + kLeastLogWeight);
      if (k + j >= row.components) shares[j] = k + j < chunk.gaussians ? -a : 0.0f;
    }
    chunk.shares().store(item.index, k, shares);
  });
}

__global__ void add_moments(const BackwardTensors tensors, const Shape shape) {
  const Item item(shape, shape.gaussians * shape.dim);
  const Chunk chunk(tensors.in, shape, item.mixture);
  const int k = item.index / shape.dim, d = item.index % shape.dim;
  double first = 0.0, second = 0.0, total = 0.0;
  item.for_each(shape.moments.splits, 1, [&](int split) {
    first += *chunk.sums(split, 0).at(k, d);
    second += *chunk.sums(split, 1).at(k, d);
    total += chunk.sums(split, 2).data[k];
  });
  first = item.sum(first), second = item.sum(second), total = item.sum(total);
  if (!item.leads) return;
  const double std = shape.std(shape.select(tensors.in, chunk.mixture), k, d);
  const float log_weight = chunk.log_weights()[k];
  const double scale = share_scale(log_weight) / (std * std);
  second += total * (*chunk.variances().at(k, d) - std * std);  // what rounding it has cost
  shape.store_dmu(tensors, chunk.mixture, k, d, first * scale);
  shape.store_dstd(tensors, chunk.mixture, k, d, second * scale / std);
  if (d > 0) return;
  shape.store_dweight(tensors, chunk.mixture, k, total / expf(fmaxf(log_weight, kLeastLogWeight)));
}
