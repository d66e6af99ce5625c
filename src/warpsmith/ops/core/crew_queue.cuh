// The queue of loads through which a thread of a crew gets its packs. It lies in shared memory, but
// each warp has its own, so it needs no barrier.
#ifndef WARPSMITH_CREW_QUEUE_CUH
#define WARPSMITH_CREW_QUEUE_CUH

#include "crew_share.cuh"
#include "warp.cuh"

// What a thread has of the inputs at one step.
template <class Op>
struct StepPacks {
  using Packed = Pack<typename Op::T>;
  Packed x, grad;

  __device__ float grad_at(int i) const { return Op::kReadsGrad ? grad[i] : 0.0f; }

  __device__ void clear_first(int count) {
    x = Packed::of([&](int i) { return i < count ? 0.0f : x[i]; });
    grad = Packed::of([&](int i) { return i < count ? 0.0f : grad_at(i); });
  }

  __device__ void keep_packed() {
    x.keep_packed();
    if constexpr (Op::kReadsGrad) grad.keep_packed();
  }
};

// It holds kSlots batches of kSteps steps, and is always full: a push replaces the oldest batch.
// If kShifted, an input may lie otherwise than out between sector boundaries. A warp then loads a
// sector more than it writes, and each lane finds its pack among the next lanes'.
template <class Op, int kSlots, bool kShifted>
class CrewQueue {
  static_assert(Op::kPadding == 0.0f, "copies fill a short pack with zeros");
  using T = typename Op::T;
  static constexpr int kVector = Pack<T>::kSize, kPacks = 4;

 public:
  static constexpr int kSteps = kPacks / (1 + Op::kReadsGrad);

  struct Input : Trail<const T> {
    int shift;
  };

  struct Source {
    Input x, grad;
  };

  __device__ static Source source(const LineTensors<Op>& tensors, const CrewShare<T>& share) {
    const auto input = [&](const T* tensor, i64 Places::* of) {
      const int shift = kShifted ? share.shift(tensor, of) : 0;
      return Input{share.reads(tensor, of, shift), shift};
    };
    return {input(tensors.x, &Places::x),
            Op::kReadsGrad ? input(tensors.grad, &Places::grad) : Input{}};
  }

  // Where other shared memory may start.
  __device__ static void* end() {
    return ptx::shared_memory<Pack<T>>() + kSlots * kPacks * kCrewThreads;
  }

  __device__ explicit CrewQueue(const CrewShape& shape) : step_(shape.step) {}

  // L2 favours what will be `read_again`.
  __device__ void push(const Source source, int batch, bool read_again) {
    if constexpr (kShifted) __syncwarp();
    copy(source.x, step_.x, batch, 0, read_again);
    if constexpr (Op::kReadsGrad) copy(source.grad, step_.grad, batch, kSteps, read_again);
    ptx::end_copy_group();
    oldest_ = oldest_ + 1 < kSlots ? oldest_ + 1 : 0;
  }

  // Waits for one more batch than the last call did, given a `push` or a `pass` between the two.
  __device__ void await() const {
    ptx::await_copy_groups<kSlots - 1>();
    if constexpr (kShifted) __syncwarp();
  }

  __device__ void pass() const { ptx::end_copy_group(); }

  // A step of the oldest batch but so many `passed` ones.
  __device__ StepPacks<Op> read(const Source& source, int step, int passed = 0) const {
    const int slot = oldest_ + passed - (oldest_ + passed < kSlots ? 0 : kSlots);
    return {read(place(slot, step), source.x.shift),
            Op::kReadsGrad ? read(place(slot, kSteps + step), source.grad.shift) : Pack<T>{}};
  }

 private:
  __device__ static Pack<T>* place(int slot, int pack) {
    return ptx::shared_memory<Pack<T>>() + (slot * kPacks + pack) * kCrewThreads + threadIdx.x;
  }

  __device__ void copy(const Input& input, i64 stride, int batch, int pack, bool stay) const {
    const T* from = input.first + batch * kSteps * stride;
    Pack<T>* to = place(oldest_, pack);
    int left = input.left(batch * kSteps);
    const bool outside = batch == 0 && input.head >= kVector;
    if (!outside && (left % kVector == 0 || left > kSteps * kVector)) {
      UNROLL for (int step = 0; step < kSteps; ++step, from += stride, to += kCrewThreads) {
        ptx::start_copy_if(left > step * kVector, to, from, stay);
      }
      return;
    }
    NO_UNROLL for (int step = 0; step < kSteps; ++step, from += stride, to += kCrewThreads) {
      const int size = outside && step == 0 ? 0 : max(min(left - step * kVector, kVector), 0);
      ptx::start_short_copy(to, from, size * sizeof(T));
    }
  }

  __device__ static Pack<T> read(const Pack<T>* own, int shift) {
    if constexpr (!kShifted) return *own;
    const int bytes = shift * sizeof(T), spare = max(int(threadIdx.x % kWarp) - (kWarp - 3), 0);
    const uint2* const pairs = reinterpret_cast<const uint2*>(own - spare) + (bytes >> 3);
    const uint2 a = pairs[0], b = pairs[1], c = pairs[2];
    u32 words[] = {a.x, a.y, b.x, b.y, c.x, c.y};
    UNROLL for (int w = 0; w < 5; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
    Pack<T> pack;
    UNROLL for (int w = 0; w < 4; ++w) {
      pack.words[w] =
          sizeof(T) == 4 ? words[w] : __funnelshift_r(words[w], words[w + 1], 8 * bytes & 16);
    }
    return pack;
  }

  const Places& step_;
  int oldest_ = 0;
};

#endif
