// What one launch works on: the same run of samples from each of a few mixtures. If all batches
// share a mixture, their samples count as one sequence of rows.
#pragma once

#include "../arguments.cuh"
#include "tile.cuh"

struct Shape : Problem {
  i64 first_mixture, chunk_mixtures, first_row, rows;
  i64 row_stride, ragged;  // ragged: the batches lie apart, so that no one stride serves
  Product densities, moments, slopes;
  i64 log_weights_at;  // in the workspace, in bytes
  // Each of the chunk's mixtures has `floats` floats of the workspace, with these parts.
  i64 start, floats, squares_at, weights_at, sums_at, parts_at;
};

// A share is stored as if its Gaussian had at least this log weight. The sums then give the
// gradient of a weight that is tiny or 0 too.
constexpr float kLeastLogWeight = -40.0f;

// The factor from stored shares to true ones.
__device__ inline float share_scale(float log_weight) {
  return expf(fminf(log_weight - kLeastLogWeight, 0.0f));
}

struct Chunk {
  const Shape& shape;
  const i64 mixture;
  float* const memory;
  const int gaussians = shape.gaussians, rows = shape.rows;
  const int dim_pitch = (shape.dim + 3) / 4 * 4, gaussian_pitch = (gaussians + 3) / 4 * 4;

  __device__ Chunk(const Inputs& in, const Shape& shape, i64 index)
      : shape(shape),
        mixture(shape.first_mixture + index),
        memory(reinterpret_cast<float*>(in.workspace) + shape.start + index * shape.floats) {}

  // The row's place among all samples of all batches.
  __device__ i64 sample(int row) const { return mixture * shape.count + shape.first_row + row; }

  // The table, with zeros past the last dimension.
  __device__ Matrix mus() const { return plane(memory, 0); }
  __device__ Matrix precisions() const { return plane(memory, 1); }  // 1 / std
  __device__ Matrix variances() const { return plane(memory, 2); }
  __device__ Matrix curvatures() const { return plane(memory, 3); }  // share_scale / std²
  __device__ Matrix shifts() const { return plane(memory, 4); }      // -mu / std
  __device__ float* log_scales() const { return plane(memory, 5).data; }
  __device__ float* log_weights() const { return log_scales() + gaussian_pitch; }
  __device__ float* far_dims() const { return log_weights() + gaussian_pitch; }  // their number

  // Σ z² over one split of the dimensions. The shares c then replace the first.
  __device__ Matrix squares(i64 split) const {
    return {memory + shape.squares_at + split * rows * gaussian_pitch, rows, gaussian_pitch};
  }
  __device__ Matrix shares() const { return squares(0); }
  __device__ float* weights() const { return memory + shape.weights_at; }

  // Over one split of the rows, with t = x - mu: Σ c·t, Σ c·(t² - variance), and Σ c in a row.
  __device__ Matrix sums(i64 split, int which) const {
    const i64 floats = 2 * i64(gaussians) * dim_pitch + gaussian_pitch;
    return plane(memory + shape.sums_at + split * floats, which);
  }

  // dx over one split of the Gaussians.
  __device__ Matrix parts(i64 split) const {
    return {memory + shape.parts_at + split * rows * dim_pitch, rows, dim_pitch};
  }

  __device__ Matrix plane(float* first, i64 index) const {
    return {first + index * gaussians * dim_pitch, gaussians, dim_pitch};
  }
};

// The chunk's samples, as the source of a panel.
template <class Element, bool kPacked>
struct Samples {
  using T = Element;
  const Shape& shape;
  const T* first;

  // They stay unconverted, so that nothing waits for the loads before they are stashed.
  struct Scalars {
    T at[4];
    __device__ float operator[](int j) const { return to_float(at[j]); }
  };

  __device__ Samples(const Inputs& in, const Chunk& chunk)
      : shape(chunk.shape),
        first(static_cast<const T*>(in.samples) + chunk.mixture * shape.batch_stride +
              shape.first_row * shape.row_stride) {}

  __device__ auto load(int row, int d) const {
    const int dim = row < int(shape.rows) ? shape.dim : 0;
    if constexpr (kPacked) {
      return d < dim ? Vec<T, 4>::load(first + row * shape.row_stride + d) : Vec<T, 4>{};
    } else {
      i64 offset = row * shape.row_stride + d * shape.dim_stride;
      if (shape.ragged) {
        const i64 batch = (shape.first_row + row) / shape.count;
        offset += batch * (shape.batch_stride - shape.count * shape.row_stride);
      }
      Scalars scalars = {};
      UNROLL for (int j = 0; j < 4; ++j) {
        if (d + j < dim) scalars.at[j] = first[offset + j * shape.dim_stride];
      }
      return scalars;
    }
  }
};

// Between the products, blockDim.x threads share an item: a sample, a Gaussian or one sum.
struct Item {
  i64 mixture, index;  // in the chunk, and in that mixture
  bool exists, leads;

  __device__ Item(const Shape& shape, i64 of_mixture) {
    const i64 item = i64(blockIdx.x) * blockDim.y + threadIdx.y;
    exists = item < shape.chunk_mixtures * of_mixture;
    leads = exists && threadIdx.x == 0;
    mixture = exists ? item / of_mixture : 0;
    index = exists ? item - mixture * of_mixture : 0;
  }

  // Calls visit(i) for the thread's part of 0, stride, 2 · stride ... below `end`.
  template <class Visit>
  __device__ void for_each(int end, int stride, Visit visit) const {
    if (!exists) return;
    _Pragma("unroll 4") for (int i = threadIdx.x * stride; i < end; i += blockDim.x * stride) {
      visit(i);
    }
  }

  // Every thread of the block must call this.
  template <class T>
  __device__ static T sum(T value) {
    value = warp_reduce(value, Sum{}, 1, blockDim.x);
    const int warps = blockDim.x / kWarp;
    if (warps <= 1) return value;
    T* const of_warps = ptx::shared_memory<T>() + threadIdx.y * warps;
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < warps; ++warp) value = value + of_warps[warp];
    return value;
  }
};
