// Small jobs on matrices, which a whole grid shares.
#pragma once

#include "../../device/warp.cuh"

constexpr int kRowThreads = 256, kRowWarps = kRowThreads / kWarp;
constexpr int kRowBatch = 8;  // rows that a thread has in flight
constexpr int kMostStripes = 256;

template <class Visit>
__device__ void for_each_index(i64 size, Visit visit) {
  const i64 threads = gridDim.x * kRowThreads;
  NO_UNROLL for (i64 i = blockIdx.x * kRowThreads + threadIdx.x; i < size; i += threads) visit(i);
}

__device__ inline int stripes_of(i64 rows) {
  return min((rows - 1) / (kRowWarps * kRowBatch) + 1, i64(kMostStripes));
}

// Writes element(row, column) to `to`, and the sums of each stripe of rows to `sums`. Both are
// contiguous, and either may be null. A block takes 32 columns of a stripe at a time.
template <class T, class Element>
__device__ void fill(T* to, i64 rows, int columns, Element element, float* sums = nullptr) {
  if (!to && !sums) return;
  __shared__ float shares[kRowWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int stripes = stripes_of(rows), tiles = (columns + kWarp - 1) / kWarp;
  NO_UNROLL for (int item = blockIdx.x; item < stripes * tiles; item += gridDim.x) {
    const int stripe = item / tiles, column = item % tiles * kWarp + lane;
    float sum = 0.0f;
    NO_UNROLL for (i64 first = (stripe * kRowWarps + warp) * kRowBatch;
                   first < rows && column < columns; first += stripes * kRowWarps * kRowBatch) {
      float values[kRowBatch];
      UNROLL for (int i = 0; i < kRowBatch; ++i) values[i] =
          element(min(first + i, rows - 1), column);
      UNROLL for (int i = 0; i < kRowBatch; ++i) {
        if (first + i >= rows) continue;
        if (to) to[(first + i) * columns + column] = from_float<T>(values[i]);
        sum += values[i];
      }
    }
    if (!sums) continue;
    shares[warp][lane] = sum;
    __syncthreads();
    if (warp == 0 && column < columns) {
      UNROLL for (int other = 1; other < kRowWarps; ++other) sum += shares[other][lane];
      sums[stripe * columns + column] = sum;
    }
    __syncthreads();
  }
}

// Adds up the stripes of the first `wanted` columns, a warp for each, in a fixed order.
template <class Leave>
__device__ void add_stripes(const float* sums, i64 rows, int columns, int wanted, Leave leave) {
  const int lane = threadIdx.x % kWarp, stripes = stripes_of(rows);
  for_each_index(i64(wanted) * kWarp, [&](i64 i) {
    float sum = 0.0f;
    UNROLL for (int stripe = 0; stripe < kMostStripes; stripe += kWarp) {
      if (stripe + lane < stripes) sum += __ldg(sums + (stripe + lane) * columns + i / kWarp);
    }
    sum = warp_reduce(sum);
    if (lane == 0) leave(i / kWarp, sum);
  });
}
