// log p where each of many mixtures has only a few samples, as in a mixture density network.
//
// A block takes one mixture, and keeps its N × K densities in shared memory. No parameter is read
// often enough to repay a table, and no gradient leaves the block: see backward.cu for their terms.
#include "arguments.cuh"

struct Shape : Problem {
  i64 lanes;  // that share the dimensions of one density; a power of two
};

template <class T>
struct Mixture {
  const Shape& shape;
  const Inputs in;
  const int count = shape.count, dim = shape.dim, components = shape.components;
  float* const pairs = ptx::shared_memory<float>();  // [n][k]

  __device__ float x(int n, int d) const {
    const T* const batch = static_cast<const T*>(in.samples) + blockIdx.x * shape.batch_stride;
    return to_float(batch[n * shape.sample_stride + d * shape.dim_stride]);
  }
  __device__ float weight(int k) const { return shape.mix_weights.load(in.mix_weights, 0, k); }
  __device__ float mu(int k, int d) const { return shape.mix_mus.load(in.mix_mus, k, d); }
  __device__ float std(int k, int d) const { return shape.mix_stds.load(in.mix_stds, k, d); }

  // Fills `pairs` with log-densities. Then a whole warp calls visit(n, log p) for each sample.
  template <class Visit>
  __device__ void log_prob(Visit visit) const {
    const int lanes = shape.lanes, all = count * components;
    for (int first = 0; first < all; first += blockDim.x / lanes) {
      const int pair = first + threadIdx.x / lanes, n = pair / components, k = pair % components;
      float density = 0.0f;
      for (int d = threadIdx.x % lanes; pair < all && d < dim; d += lanes) {
        const float scale = std(k, d), z = (x(n, d) - mu(k, d)) / scale;
        density -= fmaf(0.5f * z, z, logf(scale) + kHalfLog2Pi);
      }
      density = warp_reduce(density, Sum{}, 1, lanes);
      if (pair < all && threadIdx.x % lanes == 0) pairs[pair] = density;
    }
    __syncthreads();
    for (int n = threadIdx.x / kWarp; n < count; n += blockDim.x / kWarp) {
      ExpSum sum;
      for (int k = threadIdx.x % kWarp; k < components; k += kWarp) {
        const float term = pairs[n * components + k] + logf(weight(k));
        sum.add<1>([&](int) { return term; });
      }
      visit(n, warp_reduce(sum).log());
    }
  }
};

template <class T>
__global__ void forward_few(const ForwardTensors tensors, const Shape shape) {
  Mixture<T>{shape, shape.select(tensors.in, blockIdx.x)}.log_prob([&](int n, float log_p) {
    if (threadIdx.x % kWarp == 0) tensors.log_prob[blockIdx.x * shape.count + n] = log_p;
  });
}

template <class T>
__global__ void backward_few(const BackwardTensors tensors, const Shape shape) {
  const Mixture<T> mixture = {shape, shape.select(tensors.in, blockIdx.x)};
  const int count = mixture.count, dim = mixture.dim, components = mixture.components;
  float* const log_ps = mixture.pairs + count * components;
  mixture.log_prob([&](int n, float log_p) {
    if (threadIdx.x % kWarp == 0) log_ps[n] = log_p;
  });
  __syncthreads();

  // The densities become the shares c.
  for (int k = threadIdx.x; k < components; k += blockDim.x) {
    const float log_weight = logf(mixture.weight(k));
    float dweight = 0.0f;
    for (int n = 0; n < count; ++n) {
      float& pair = mixture.pairs[n * components + k];
      const float a = tensors.grad_log_prob[blockIdx.x * shape.count + n];
      const float ratio = log_ps[n] == -kInfinity ? -kInfinity : pair - log_ps[n];
      pair = a * fast_exp(ratio + log_weight);
      dweight += a * fast_exp(ratio > kLargestLogRatio ? kLargestLogRatio : ratio);
    }
    shape.store_dweight(tensors, blockIdx.x, k, dweight);
  }
  __syncthreads();

  for (int i = threadIdx.x; i < components * dim; i += blockDim.x) {
    const int k = i / dim, d = i % dim;
    const float mu = mixture.mu(k, d), precision = 1.0f / mixture.std(k, d);
    float first = 0.0f, second = 0.0f;
    for (int n = 0; n < count; ++n) {
      const float c = mixture.pairs[n * components + k], z = (mixture.x(n, d) - mu) * precision;
      first += c * z;
      second += fmaf(c * z, z, -c);
    }
    shape.store_dmu(tensors, blockIdx.x, k, d, first * precision);
    shape.store_dstd(tensors, blockIdx.x, k, d, second * precision);
  }

  for (int i = threadIdx.x; tensors.grad_samples && i < count * dim; i += blockDim.x) {
    const int n = i / dim, d = i % dim;
    const float x = mixture.x(n, d);
    float dx = 0.0f;
    for (int k = 0; k < components; ++k) {
      const float precision = 1.0f / mixture.std(k, d), z = (x - mixture.mu(k, d)) * precision;
      dx -= mixture.pairs[n * components + k] * z * precision;
    }
    static_cast<T*>(tensors.grad_samples)[blockIdx.x * shape.count * dim + i] = from_float<T>(dx);
  }
}
