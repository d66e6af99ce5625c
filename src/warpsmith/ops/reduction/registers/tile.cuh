// Which elements of which lines a thread holds, and how it loads and stores them.
//
// threadIdx.x follows the tensor's densest axis, in rows and in columns, so that accesses coalesce.
#pragma once

#include "../policy.cuh"

enum Walk {
  kRowVectors,      // 16 bytes of one row at a time, with a ragged head and tail peeled off
  kRowElements,     // any strides
  kColumnVectors,   // 16 bytes of neighbouring columns at a time
  kColumnElements,  // any strides
};

template <int kRank>
struct LineShape {
  Axis along;
  Axis across[kRank];  // the axes that tell lines apart, densest first
  i64 lines;
  i64 splits;  // how many blocks share a line
  i64 tiles;   // how many tiles each of them takes
  Scalars scalars;
};

// A thread's share of one step along its lines: kVecs × 4 registers for each input.
template <class Op, Walk kWalk, int kVecs>
class LineTile {
  using T = typename Op::T;
  static constexpr bool kVectorized = kWalk == kRowVectors || kWalk == kColumnVectors;
  static constexpr int kVecSize = Vec<T>::kSize;
  // A unit is one step along the line: a vector, or an element.
  static constexpr int kUnits = kVectorized ? kVecs : 4 * kVecs;

 public:
  static constexpr bool kRows = kWalk == kRowVectors || kWalk == kRowElements;
  static constexpr int kLines = kWalk == kColumnVectors ? kVecSize : 1;

  const int line_thread = kRows ? threadIdx.x : threadIdx.y;
  const int line_threads = kRows ? blockDim.x : blockDim.y;
  const int block_line = kRows ? threadIdx.y : threadIdx.x;  // which of the block's lines
  const int block_lines = kRows ? blockDim.y : blockDim.x;
  u32 split = 0;
  bool live;
  Places at = {};  // of the first element of the thread's first line

  // Blocks count along the densest axis first.
  template <int kRank>
  __device__ LineTile(const LineTensors<Op>& tensors, const LineShape<kRank>& shape, u32 block)
      : tensors_(tensors), along_(shape.along) {
    u32 group = block;
    if (const u32 splits = shape.splits; splits > 1) {
      const u32 groups = gridDim.x / splits;
      split = kRows ? block % splits : block / groups;
      group = kRows ? block / splits : block % groups;
    }
    unsigned long long rest = (i64(group) * block_lines + block_line) * kLines;
    live = rest < shape.lines;
    UNROLL for (int a = 0; a < kRank; ++a) {
      const auto& [size, stride] = shape.across[a];
      const i64 index = a + 1 < kRank ? rest % size : rest;
      if (a + 1 < kRank) rest /= size;
      at = at.moved(stride, index);
    }
    units_ = live ? along_.size : 0;
    if constexpr (kWalk == kRowVectors) {
      const int past_boundary = elements_to(tensors.x + at.x) % kVecSize;
      head_ = (kVecSize - past_boundary) % kVecSize;
      units_ = live ? (along_.size - head_) / kVecSize : 0;
      edge_ = line_thread < head_ ? line_thread : line_thread + units_ * kVecSize;
    }
  }

  __device__ void load(i64 tile) {
    first_ = tile * kUnits * line_threads + line_thread;
    left_ = max(min(units_ - first_, i64(kUnits) * line_threads), i64(0));
    has_edge_ = kWalk == kRowVectors && live && tile == 0 && edge_ < along_.size;
    x_ = read(tensors_.x + at.x, along_.stride.x, Op::kPadding);
    if constexpr (Op::kReadsGrad) grad_ = read(tensors_.grad + at.grad, along_.stride.grad, 0.0f);
  }

  __device__ void add_to(typename Op::State (&states)[kLines]) const {
    constexpr int kEach = kVecs * Held::kSize / kLines + (kWalk == kRowVectors);
    UNROLL for (int line = 0; line < kLines; ++line) {
      Op::template add<kEach>(
          states[line], [&](int i) { return x_[i * kLines + line]; },
          [&](int i) { return Op::kReadsGrad ? grad_[i * kLines + line] : 0.0f; });
    }
  }

  __device__ void keep_packed() {
    UNROLL for (int i = 0; i < kVecs; ++i) {
      x_.vecs[i].keep_packed();
      if constexpr (Op::kReadsGrad) grad_.vecs[i].keep_packed();
    }
  }

  template <bool kStreaming>
  __device__ void store(const typename Op::Factor (&factors)[kLines]) const {
    const auto result = [&](int i) {
      return Op::apply(factors[i % kLines], x_[i], Op::kReadsGrad ? grad_[i] : 0.0f);
    };
    T* const start = tensors_.out + at.out;
    const i64 step = unit_stride(along_.stride.out);
    T* unit = start + head_ + first_ * step;
    UNROLL for (int u = 0; u < kUnits; ++u, unit += line_threads * step) {
      if (u * line_threads >= left_) continue;
      if constexpr (kVectorized) {
        const Held vec = Held::of([&](int i) { return result(u * kVecSize + i); });
        kStreaming ? vec.store_streaming(unit) : vec.store(unit);
      } else {
        *unit = from_float<T>(result(u));
      }
    }
    if (has_edge_) start[edge_] = from_float<T>(result(kVecs * Held::kSize));
  }

 private:
  using Held = Vec<Either<kVectorized, T, float>>;

  struct Values {
    Held vecs[kVecs];
    float edge;  // one element of the row's ragged head or tail

    __device__ float operator[](int i) const {
      return i < kVecs * Held::kSize ? vecs[i / Held::kSize % kVecs][i % Held::kSize] : edge;
    }
  };

  __device__ static i64 unit_stride(i64 stride) { return kWalk == kRowVectors ? kVecSize : stride; }

  __device__ Values read(const T* start, i64 stride, float padding) const {
    Values values;
    const i64 step = unit_stride(stride);
    const T* unit = start + head_ + first_ * step;
    UNROLL for (int u = 0; u < kUnits; ++u, unit += line_threads * step) {
      const bool inside = u * line_threads < left_;
      if constexpr (kVectorized) {
        values.vecs[u] = Held::filled(padding);
        if (inside) values.vecs[u] = Held::load(unit);
      } else {
        T element = from_float<T>(padding);
        if (inside) element = *unit;
        values.vecs[u / 4].words[u % 4] = __float_as_uint(to_float(element));
      }
    }
    T edge = from_float<T>(padding);
    if (has_edge_) edge = start[edge_];
    values.edge = to_float(edge);
    return values;
  }

  const LineTensors<Op>& tensors_;
  const Axis& along_;
  i64 units_;     // in the whole line
  int head_ = 0;  // elements before the row's first 16-byte boundary
  i64 edge_ = 0;  // the element of the head or tail that falls to this thread, if below the size
  i64 first_;     // this thread's first unit of the tile
  int left_;      // units from there to the tile's end
  bool has_edge_;
  Values x_, grad_;
};
