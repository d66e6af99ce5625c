// A staged tile that moves on to registers, so that the next can load while it waits for its sums.
//
// The registers hold the packs of out, and all of a thread's packs cross the same lines. If the
// tile is one run in out, the block's stride must be a multiple of its width: so slots must equal
// lines. If it is a strip of runs, a thread takes one pack of runs `period` apart, which lie alike.
#ifndef WARPSMITH_HELD_TILE_CUH
#define WARPSMITH_HELD_TILE_CUH

#include "staged_tile.cuh"

// The 16 bytes that start `shift` bytes into `low`, and go on in `high`.
template <class T>
__device__ Pack<T> shifted(const Pack<T>& low, const Pack<T>& high, int shift) {
  u32 words[8];
  UNROLL for (int w = 0; w < 4; ++w) words[w] = low.words[w], words[4 + w] = high.words[w];
  UNROLL for (int w = 0; w < 6; ++w) words[w] = shift & 8 ? words[w + 2] : words[w];
  UNROLL for (int w = 0; w < 5; ++w) words[w] = shift & 4 ? words[w + 1] : words[w];
  Pack<T> pack;
  UNROLL for (int w = 0; w < 4; ++w) {
    pack.words[w] =
        sizeof(T) == 4 ? words[w] : __funnelshift_r(words[w], words[w + 1], 8 * shift & 16);
  }
  return pack;
}

template <class Op, bool kRows, int kPacks>
class HeldTile : public StagedTile<Op, kRows> {
  using T = typename Op::T;
  using Tile = StagedTile<Op, kRows>;
  static constexpr int kVector = Pack<T>::kSize;

 public:
  __device__ HeldTile(const Tile& tile, int period) : Tile(tile), period_(period) {
    const int (&extent)[kAxes] = this->box_.extent;
    const int packs = period ? block_threads() / period : block_threads();
    run_ = block_thread() / packs;
    length_ = period ? extent[kInner] : extent[kInner] * extent[kAlong];
    T* const start = this->out_.global + run_ * this->shape_.axes[kAlong].stride.out;
    at_ = block_thread() % packs * kVector - elements_to(start) % kVector;
    first_ = start + at_;
    if (period) {
      held_ = run_ < period && at_ < length_ ? (extent[kAlong] - run_ + period - 1) / period : 0;
    } else {
      held_ = (length_ - at_ + packs * kVector - 1) / (packs * kVector);
    }
  }

  // After this and a barrier, the shared memory is free.
  __device__ void hold() {
    hold(x_packs_, this->x_);
    if constexpr (Op::kReadsGrad) hold(grad_packs_, this->grad_);
  }

  // Maps and writes the tile, given the state of each slot's whole line.
  __device__ void store(const typename Op::State* totals) const {
    constexpr int kLines = kRows ? 1 : kVector;
    typename Op::Factor factors[kLines];
    int line = (at_ + kVector * Tile::slots()) % Tile::slots();
    UNROLL for (int i = 0; i < kLines; ++i) {
      factors[i] = Op::result(totals[line], this->shape_.scalars);
      line = line + 1 < Tile::slots() ? line + 1 : 0;
    }

    const Sectors sectors = this->own_sectors();
    const int at_step = period_ ? 0 : block_threads() * kVector;
    const i64 step = at_step + period_ * this->shape_.axes[kAlong].stride.out;
    T* to = first_;
    int at = at_;
    UNROLL for (int k = 0; k < kPacks; ++k, to += step, at += at_step) {
      if (k >= held_ || !sectors.include(to, at)) continue;
      const auto result = [&](int i) {
        return Op::apply(factors[i % kLines], x_packs_[k][i],
                         Op::kReadsGrad ? grad_packs_[k][i] : 0.0f);
      };
      const auto pack = Pack<T>::of(result);
      if (at >= 0 && at + kVector <= length_) {
        __stwb(reinterpret_cast<uint4*>(to), __builtin_bit_cast(uint4, pack));
      } else {
        store_part(pack, to, -at, length_ - at);
      }
    }
  }

 private:
  __device__ static __noinline__ void store_part(Pack<T> pack, T* to, int begin, int end) {
    UNROLL for (int i = 0; i < kVector; ++i) {
      if (i >= begin && i < end) to[i] = from_float<T>(pack[i]);
    }
  }

  __device__ void hold(Pack<T> (&packs)[kPacks], const Runs<T, const T>& runs) const {
    const int pitch = runs.staging.pitch[kAlong], first = runs.shared + run_ * pitch + at_;
    const int step = period_ ? period_ / kVector * pitch : block_threads();
    const int shift = first * sizeof(T) % 16, pack = (first + kVector) / kVector - 1;
    const Pack<T>* const staged = ptx::shared_memory<Pack<T>>();
    if (shift == 0) {
      UNROLL for (int k = 0; k < kPacks; ++k) {
        if (k < held_) packs[k] = staged[pack + k * step];
      }
      return;
    }
    // This tensor lies otherwise than out between 16-byte boundaries.
    UNROLL for (int k = 0; k < kPacks; ++k) {
      const int low = pack + k * step;
      if (k < held_) packs[k] = shifted(staged[max(low, 0)], staged[low + 1], shift);
    }
  }

  const int period_;
  int run_, at_;  // where the thread's first pack starts: before the run, if that has a ragged head
  int length_;    // of a run
  int held_;      // packs
  T* first_;
  Pack<T> x_packs_[kPacks], grad_packs_[kPacks];
};

#endif
