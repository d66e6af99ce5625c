// Short lines in a dense tensor, whose ends fall anywhere between 16-byte boundaries.
//
// Such a tensor is a row of small slabs, (line, width) each. A block copies a run of whole slabs
// to shared memory in 16-byte packs, gives each line to one thread, and copies the results back.
#ifndef WARPSMITH_SLABS_CUH
#define WARPSMITH_SLABS_CUH

#include "line_tile.cuh"

struct SlabShape {
  Axis along, inner, outer;  // (outer, along, inner) is dense in x
  i64 slabs;                 // for each block
  Scalars scalars;
};

constexpr int kSlabThreads = 256;
constexpr int kSlabPacks = 4;  // for each thread and input

template <class T>
__device__ void stage(T* to, const T* from, int count) {
  constexpr int kVector = Pack<T>::kSize;
  Pack<T> packs[kSlabPacks];
  UNROLL for (int i = 0; i < kSlabPacks; ++i) {
    const int at = (i * kSlabThreads + threadIdx.x) * kVector;
    if (at + kVector <= count) packs[i] = Pack<T>::load(from + at);
  }
  UNROLL for (int i = 0; i < kSlabPacks; ++i) {
    const int at = (i * kSlabThreads + threadIdx.x) * kVector;
    if (at + kVector <= count) packs[i].store(to + at);
  }
  if (const int at = count / kVector * kVector + threadIdx.x; at < count) to[at] = from[at];
}

template <class T>
__device__ void unstage(T* to, const T* from, int count) {
  constexpr int kVector = Pack<T>::kSize;
  UNROLL for (int i = 0; i < kSlabPacks; ++i) {
    const int at = (i * kSlabThreads + threadIdx.x) * kVector;
    if (at + kVector <= count)
      reinterpret_cast<const Pack<T>*>(from + at)->store_streaming(to + at);
  }
  if (const int at = count / kVector * kVector + threadIdx.x; at < count) to[at] = from[at];
}

// What `resident` does if it both reduces and applies; otherwise what `reduce` or `apply` does.
// A thread takes kBatch elements of its line at a time.
template <class Op, bool kReduces, bool kApplies, int kBatch>
__global__ void __launch_bounds__(kSlabThreads)
    slabs(const LineTensors<Op> tensors, const SlabShape shape) {
  using T = typename Op::T;
  const int length = shape.along.size, width = shape.inner.size;
  const i64 first_slab = blockIdx.x * shape.slabs, first = first_slab * length * width;
  const int lines = int(min(shape.slabs, shape.outer.size - first_slab)) * width;
  T* const x = ptx::shared_memory<T>();
  T* const grad = x + kSlabThreads * kSlabPacks * Pack<T>::kSize;
  stage(x, tensors.x + first, lines * length);
  if constexpr (Op::kReadsGrad) stage(grad, tensors.grad + first, lines * length);
  __syncthreads();

  NO_UNROLL for (u32 line = threadIdx.x; line < lines; line += kSlabThreads) {
    const int slab = width == 1 ? line : line / width, column = line - slab * width;
    const int begin = slab * length * width + column, end = begin + length * width;
    const auto place = [&](i64 of_outer, i64 of_inner) {
      return (first_slab + slab) * of_outer + column * of_inner;
    };
    const auto read = [&](const T* from, int at, float padding) {
      return at < end ? to_float(from[at]) : padding;
    };
    const auto dy = [&](int at) { return Op::kReadsGrad ? read(grad, at, 0.0f) : 0.0f; };
    const i64 at_line = place(shape.outer.stride.line, shape.inner.stride.line);

    typename Op::Factor factor;
    if constexpr (kReduces) {
      typename Op::State state;
      NO_UNROLL for (int at = begin; at < end; at += kBatch * width) {
        Op::template add<kBatch>(
            state, [&](int i) { return read(x, at + i * width, Op::kPadding); },
            [&](int i) { return dy(at + i * width); });
      }
      factor = Op::result(state, shape.scalars);
      if constexpr (!kApplies) Op::results(tensors)[at_line] = factor;
    } else {
      factor =
          Op::factor(tensors, at_line, place(shape.outer.stride.grad, shape.inner.stride.grad));
    }
    if constexpr (kApplies) {
      NO_UNROLL for (int at = begin; at < end; at += kBatch * width) {
        float results[kBatch];
        UNROLL for (int i = 0; i < kBatch; ++i) {
          results[i] = Op::apply(factor, read(x, at + i * width, 0.0f), dy(at + i * width));
        }
        UNROLL for (int i = 0; i < kBatch; ++i) {
          if (at + i * width < end) x[at + i * width] = from_float<T>(results[i]);
        }
      }
    }
  }

  if constexpr (kApplies) {
    __syncthreads();
    unstage(tensors.out + first, x, lines * length);
  }
}

#endif
