// Which elements of which lines a thread holds, and how it loads and stores them.
//
// threadIdx.x follows the tensor's densest axis, in rows and in columns, so that accesses coalesce.
#ifndef WARPSMITH_REGISTERS_TILE_CUH
#define WARPSMITH_REGISTERS_TILE_CUH

#include "../policy.cuh"

enum Walk {
  kRowPacks,        // 16 bytes of one row at a time, with a ragged head and tail peeled off
  kRowElements,     // any strides
  kColumnPacks,     // 16 bytes of neighbouring columns at a time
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

// A thread's share of one step along its lines: kPacks × 4 registers for each input.
template <class Op, Walk kWalk, int kPacks>
class LineTile {
  using T = typename Op::T;
  static constexpr bool kPacked = kWalk == kRowPacks || kWalk == kColumnPacks;
  static constexpr int kVector = Vec<T>::kSize;
  // A unit is one step along the line: a pack, or an element.
  static constexpr int kUnits = kPacked ? kPacks : 4 * kPacks;

 public:
  static constexpr bool kRows = kWalk == kRowPacks || kWalk == kRowElements;
  static constexpr int kLines = kWalk == kColumnPacks ? kVector : 1;

  const int member = kRows ? threadIdx.x : threadIdx.y;
  const int members = kRows ? blockDim.x : blockDim.y;
  const int slot = kRows ? threadIdx.y : threadIdx.x;  // which of the block's lines
  const int slots = kRows ? blockDim.y : blockDim.x;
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
    unsigned long long rest = (i64(group) * slots + slot) * kLines;
    live = rest < shape.lines;
    UNROLL for (int a = 0; a < kRank; ++a) {
      const auto& [size, stride] = shape.across[a];
      const i64 index = a + 1 < kRank ? rest % size : rest;
      if (a + 1 < kRank) rest /= size;
      at = at.moved(stride, index);
    }
    units_ = live ? along_.size : 0;
    if constexpr (kWalk == kRowPacks) {
      const int past_boundary = elements_to(tensors.x + at.x) % kVector;
      head_ = (kVector - past_boundary) % kVector;
      units_ = live ? (along_.size - head_) / kVector : 0;
      edge_ = member < head_ ? member : member + units_ * kVector;
    }
  }

  __device__ void load(i64 tile) {
    first_ = tile * kUnits * members + member;
    left_ = max(min(units_ - first_, i64(kUnits) * members), i64(0));
    has_edge_ = kWalk == kRowPacks && live && tile == 0 && edge_ < along_.size;
    x_ = read(tensors_.x + at.x, along_.stride.x, Op::kPadding);
    if constexpr (Op::kReadsGrad) grad_ = read(tensors_.grad + at.grad, along_.stride.grad, 0.0f);
  }

  __device__ void add_to(typename Op::State (&states)[kLines]) const {
    constexpr int kEach = kPacks * Held::kSize / kLines + (kWalk == kRowPacks);
    UNROLL for (int line = 0; line < kLines; ++line) {
      Op::template add<kEach>(
          states[line], [&](int i) { return x_[i * kLines + line]; },
          [&](int i) { return Op::kReadsGrad ? grad_[i * kLines + line] : 0.0f; });
    }
  }

  __device__ void keep_packed() {
    UNROLL for (int i = 0; i < kPacks; ++i) {
      x_.packs[i].keep_packed();
      if constexpr (Op::kReadsGrad) grad_.packs[i].keep_packed();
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
    UNROLL for (int u = 0; u < kUnits; ++u, unit += members * step) {
      if (u * members >= left_) continue;
      if constexpr (kPacked) {
        const Held pack = Held::of([&](int i) { return result(u * kVector + i); });
        kStreaming ? pack.store_streaming(unit) : pack.store(unit);
      } else {
        *unit = from_float<T>(result(u));
      }
    }
    if (has_edge_) start[edge_] = from_float<T>(result(kPacks * Held::kSize));
  }

 private:
  using Held = Vec<Either<kPacked, T, float>>;

  struct Values {
    Held packs[kPacks];
    float edge;  // one element of the row's ragged head or tail

    __device__ float operator[](int i) const {
      return i < kPacks * Held::kSize ? packs[i / Held::kSize % kPacks][i % Held::kSize] : edge;
    }
  };

  __device__ static i64 unit_stride(i64 stride) { return kWalk == kRowPacks ? kVector : stride; }

  __device__ Values read(const T* start, i64 stride, float padding) const {
    Values values;
    const i64 step = unit_stride(stride);
    const T* unit = start + head_ + first_ * step;
    UNROLL for (int u = 0; u < kUnits; ++u, unit += members * step) {
      const bool inside = u * members < left_;
      if constexpr (kPacked) {
        values.packs[u] = Held::filled(padding);
        if (inside) values.packs[u] = Held::load(unit);
      } else {
        T element = from_float<T>(padding);
        if (inside) element = *unit;
        values.packs[u / 4].words[u % 4] = __float_as_uint(to_float(element));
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

#endif
