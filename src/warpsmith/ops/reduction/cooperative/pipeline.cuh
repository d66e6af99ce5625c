// The queue of loads through which a thread gets its vectors. It lies in shared memory,
// but each warp has its own, so it needs no barrier.
#pragma once

#include "partition.cuh"
#include "../../device/warp.cuh"

// What a thread has of the inputs at one step.
template <class Op>
struct StepInputs {
  Vec<Nth<0, typename Op::Inputs>> vecs[kInputs<Op>];

  __device__ Floats<kInputs<Op>> operator[](int i) const {
    Floats<kInputs<Op>> in;
    UNROLL for (int k = 0; k < kInputs<Op>; ++k) in.of[k] = vecs[k][i];
    return in;
  }

  __device__ void keep_packed() { UNROLL for (auto& vec : vecs) vec.keep_packed(); }
};

// It holds kQueued batches of kSteps steps, and is always full: a push replaces the oldest batch.
// If kShifted, an input may lie otherwise than out between sector boundaries. A warp then loads a
// sector more than it writes, and each lane finds its vector among the next lanes'.
template <class Op, int kQueued, bool kShifted>
class LoadQueue {
  using T = Nth<0, typename Op::Inputs>;
  static constexpr int kVecSize = Vec<T>::kSize, kVecs = 4;

 public:
  static constexpr int kSteps = kVecs / kInputs<Op>;

  struct Plain : Trail<const T> {
    int shift;
  };

  struct Segmented : Plain {
    u32 index;  // of the first vector, in its row
  };

  using Input = Either<kSegmented<Op>, Segmented, Plain>;

  struct Source {
    Input inputs[kInputs<Op>];
  };

  __device__ static Source source(const LineTensors<Op>& tensors, const Partition<Op>& share) {
    Source source;
    for_each<kInputs<Op>>([&]<int K>(Int<K>) {
      const int shift = kShifted ? share.shift(operand<K>(tensors), K) : 0;
      static_cast<Plain&>(source.inputs[K]) = {share.reads(operand<K>(tensors), K, shift), shift};
      if constexpr (kSegmented<Op>) source.inputs[K].index = share.position(K);
    });
    return source;
  }

  // Where other shared memory may start.
  __device__ static void* end() {
    return ptx::shared_memory<Vec<T>>() + kQueued * kVecs * kCooperativeBlock;
  }

  __device__ explicit LoadQueue(const CooperativeShape<Op>& shape)
      : step_(shape.step), scalars_(shape.scalars) {}

  // L2 favours what will be `read_again`.
  __device__ void push(const Source source, int batch, bool read_again) {
    if constexpr (kShifted) __syncwarp();
    for_each<kInputs<Op>>([&]<int K>(Int<K>) { copy<K>(source.inputs[K], batch, read_again); });
    ptx::end_copy_group();
    oldest_ = oldest_ + 1 < kQueued ? oldest_ + 1 : 0;
  }

  // Waits for one more batch than the last call did, given a `push` or a `pass` between the two.
  __device__ void await() const {
    ptx::await_copy_groups<kQueued - 1>();
    if constexpr (kShifted) __syncwarp();
  }

  __device__ void pass() const { ptx::end_copy_group(); }

  // A step of the oldest batch but so many `passed` ones.
  __device__ StepInputs<Op> read(const Source& source, int step, int passed = 0) const {
    const int batch = oldest_ + passed - (oldest_ + passed < kQueued ? 0 : kQueued);
    StepInputs<Op> in;
    UNROLL for (int k = 0; k < kInputs<Op>; ++k) {
      in.vecs[k] = read(place(batch, k * kSteps + step), source.inputs[k].shift);
    }
    return in;
  }

 private:
  __device__ static Vec<T>* place(int batch, int vec) {
    return ptx::shared_memory<Vec<T>>() + (batch * kVecs + vec) * kCooperativeBlock + threadIdx.x;
  }

  // Starts a batch's copies from one input, with padding for what lies outside the slab.
  template <int K>
  __device__ void copy(const Input& input, int batch, bool stay) const {
    constexpr float kPadding = padding<Op>(K);
    const i64 stride = step_[K];
    const T* from = input.first + batch * kSteps * stride;
    Vec<T>* to = place(oldest_, K * kSteps);
    int begin = batch == 0 ? input.head : 0, end = input.left(batch * kSteps);
    const auto gaps = [&](int step) -> i64 {
      if constexpr (!kSegmented<Op>)
        return 0;
      else
        return skipped<Op, K>(scalars_, input.index + (batch * kSteps + step) * u32(stride));
    };
    if (begin == 0 && (end >= kSteps * kVecSize || (kPadding == 0.0f && end % kVecSize == 0))) {
      UNROLL for (int step = 0; step < kSteps; ++step, from += stride, to += kCooperativeBlock) {
        ptx::start_copy_if(end > step * kVecSize, to, from + gaps(step), stay);
      }
      return;
    }
    NO_UNROLL for (int step = 0; step < kSteps; ++step, from += stride, to += kCooperativeBlock) {
      if (begin == 0 && end >= kVecSize) {
        ptx::start_copy_if(true, to, from + gaps(step), stay);
      } else {
        *to = Vec<T>::filled(kPadding);
        NO_UNROLL for (int i = begin; i < end && i < kVecSize; ++i) reinterpret_cast<T*>(to)[i] =
            from[i];
      }
      begin = 0, end -= kVecSize;
    }
  }

  __device__ static Vec<T> read(const Vec<T>* own, int shift) {
    if constexpr (!kShifted) return *own;
    // A warp's last two lanes write nothing. They step back, so as to read only the warp's vectors.
    const int bytes = shift * sizeof(T), spare = max(int(threadIdx.x % kWarp) - (kWarp - 3), 0);
    const uint2* const pairs = reinterpret_cast<const uint2*>(own - spare) + (bytes >> 3);
    const uint2 a = pairs[0], b = pairs[1], c = pairs[2];
    u32 words[] = {a.x, a.y, b.x, b.y, c.x, c.y};
    return Vec<T>::shifted(words, bytes);
  }

  const Places<Op>& step_;
  const typename Op::Scalars& scalars_;
  int oldest_ = 0;
};
