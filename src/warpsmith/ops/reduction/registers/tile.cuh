// Which elements of which lines a thread holds, and how it loads and stores them.
//
// threadIdx.x follows the tensor's densest axis, in rows and in columns, so that accesses coalesce.
#pragma once

#include "../policy.cuh"

enum Walk {
  kRowVectors,      // 16 bytes of one row at a time, with a ragged head and tail peeled off
  kRowShifted,      // the same where the inputs lie otherwise than the outputs between boundaries
  kRowElements,     // any strides
  kColumnVectors,   // 16 bytes of neighbouring columns at a time
  kColumnElements,  // any strides
};

template <class Op, int kRank>
struct LineShape {
  Axis<Op> along, across[kRank];
  i64 lines;
  i64 splits;  // how many blocks share a line
  i64 tiles;   // how many tiles each of them takes
  typename Op::Scalars scalars;
};

// A thread's share of one step along its lines: kVecs × 4 registers for each input.
template <class Op, Walk kWalk, int kVecs>
class LineTile {
  static constexpr bool kPeeled = kWalk == kRowVectors || kWalk == kRowShifted;
  static constexpr bool kVectorized = kPeeled || kWalk == kColumnVectors;
  static constexpr int kVecSize = kVecSizeOf<Op>;
  // A unit is one step along the line: a vector, or an element.
  static constexpr int kUnits = kVectorized ? kVecs : 4 * kVecs;
  static constexpr int kUnitLength = kPeeled ? kVecSize : 1;
  static constexpr int kBatchUnits = batch_size<Op>(kUnits * kUnitLength) / kUnitLength;

 public:
  static constexpr bool kRows = kPeeled || kWalk == kRowElements;
  static constexpr int kLines = kWalk == kColumnVectors ? kVecSize : 1;

  const int line_thread = kRows ? threadIdx.x : threadIdx.y;
  const int line_threads = kRows ? blockDim.x : blockDim.y;
  const int block_line = kRows ? threadIdx.y : threadIdx.x;  // which of the block's lines
  const int block_lines = kRows ? blockDim.y : blockDim.x;
  u32 split = 0;
  bool live;

  // Blocks count along the densest axis first.
  template <int kRank>
  __device__ LineTile(const LineTensors<Op>& tensors, const LineShape<Op, kRank>& shape, u32 block)
      : line_{tensors, shape.along, shape.scalars}, to_next_line_(shape.across[0].stride) {
    u32 group = block;
    if (const u32 splits = shape.splits; splits > 1) {
      const u32 groups = gridDim.x / splits;
      split = kRows ? block % splits : block / groups;
      group = kRows ? block / splits : block % groups;
    }
    line_.number = (i64(group) * block_lines + block_line) * kLines;
    live = line_.number < shape.lines;
    if (!live) line_.number = 0;  // The policy may still look things up.
    line_.at = locate(shape.across, static_cast<unsigned long long>(line_.number));
    units_ = live ? shape.along.size : 0;
    if constexpr (kPeeled) {
      constexpr int kLead = kWalk == kRowShifted ? kInputs<Op> : 0;
      head_ = (kVecSize - elements_to(start_of<kLead>(line_)) % kVecSize) % kVecSize;
      // A shifted load reaches into the next vector, which must lie in the row too.
      units_ = live ? (shape.along.size - head_) / kVecSize - (kWalk == kRowShifted) : 0;
      edge_ = line_thread < head_ ? line_thread : line_thread + units_ * kVecSize;
    }
  }

  // One of the thread's kLines.
  __device__ Line<Op> line(int i = 0) const {
    return {line_.tensors, line_.along, line_.scalars, line_.at.moved(to_next_line_, i),
            line_.number + i};
  }

  __device__ void load(i64 tile) {
    first_ = tile * kUnits * line_threads + line_thread;
    left_ = max(min(units_ - first_, i64(kUnits) * line_threads), i64(0));
    has_edge_ = kPeeled && live && tile == 0 && edge_ < line_.along.size;
    for_each<kInputs<Op>>([&]<int K>(Int<K>) { read<K>(get<K>(inputs_)); });
    if constexpr (kWalk == kRowShifted) {
      for_each<kInputs<Op>>([&]<int K>(Int<K>) { realign<K>(get<K>(inputs_)); });
    }
  }

  template <class State>
  __device__ void add_to(State (&states)[kLines]) const {
    UNROLL for (int i = 0; i < kLines; ++i) {
      UNROLL for (int first = 0; first < kUnits; first += kBatchUnits) {
        Op::add(states[i], Each{*this, i, first}, line(i));
      }
    }
  }

  __device__ void keep_packed(u32 zero) {
    for_each<kInputs<Op>>([&]<int K>(Int<K>) {
      UNROLL for (auto& vec : get<K>(inputs_).vecs) vec.keep_packed(zero);
    });
  }

  template <bool kStreaming>
  __device__ void store(const typename Op::Factor (&factors)[kLines]) const {
    for_each<kOutputs<Op>>([&]<int K>(Int<K>) { write<K, kStreaming>(factors); });
  }

 private:
  template <class T>
  struct Values {
    using Held = Either<kVectorized, Vec<T, kVecSize>, Vec<float>>;
    Held vecs[kVecs];
    float edge;  // one element of the row's ragged head or tail
  };

  __device__ bool inside(int unit) const { return unit * line_threads < left_; }

  __device__ i64 index(int unit) const {
    return head_ + (first_ + unit * line_threads) * kUnitLength;
  }

  // Element i of a unit: along its row, or across its columns.
  __device__ Element<kInputs<Op>> element(int unit, int i) const {
    Element<kInputs<Op>> in;
    in.index = index(unit) + (kPeeled ? i : 0);
    for_each<kInputs<Op>>([&]<int K>(Int<K>) {
      const auto& vecs = get<K>(inputs_).vecs;
      in.of[K] = kVectorized ? vecs[unit % kVecs][i] : vecs[unit / 4][unit % 4];
    });
    return in;
  }

  __device__ Element<kInputs<Op>> edge() const {
    Element<kInputs<Op>> in;
    in.index = edge_;
    for_each<kInputs<Op>>([&]<int K>(Int<K>) { in.of[K] = get<K>(inputs_).edge; });
    return in;
  }

  struct Each {
    using First = Nth<0, typename Op::Inputs>;
    const LineTile& tile;
    int line, first;

    template <class Visit>
    __device__ void operator()(Visit visit) const {
      UNROLL for (int u = first; u < first + kBatchUnits && u < kUnits; ++u) {
        if (!kPadded<Op> && !tile.inside(u)) continue;
        UNROLL for (int i = 0; i < kUnitLength; ++i) visit(tile.element(u, line + i));
      }
      if (kPeeled && first == 0 && (kPadded<Op> || tile.has_edge_)) visit(tile.edge());
    }

    // Of the first input, two at a time. Unpacked for this, they would stay so, and spill.
    __device__ float largest() const
      requires(kPeeled && sizeof(First) == 2 && kBatchUnits == kUnits)
    {
      auto pair =
          Vec<First, 2>::filled(kPadded<Op> || tile.has_edge_ ? tile.edge()[0] : -kInfinity);
      UNROLL for (int u = 0; u < kUnits; ++u) {
        if (!kPadded<Op> && !tile.inside(u)) continue;
        UNROLL for (const u32 word : get<0>(tile.inputs_).vecs[u].words) {
          u32& both = pair.words[0];
          both = kSame<First, Half> ? ptx::max_halves(both, word) : ptx::max_bfloats(both, word);
        }
      }
      return ptx::max_or_nan(pair[0], pair[1]);
    }
  };

  __device__ i64 unit_stride(int k) const { return kPeeled ? kVecSize : line_.along.stride[k]; }

  // How far an input's units start after a 16-byte boundary, in elements.
  template <int K>
  __device__ int shift() const {
    return kWalk == kRowShifted ? (elements_to(start_of<K>(line_)) + head_) % kVecSize : 0;
  }

  template <int K, class T>
  __device__ void read(Values<T>& values) const {
    using Held = typename Values<T>::Held;
    constexpr float kPadding = padding<Op>(K);
    const T* const start = start_of<K>(line_);
    const T* unit = start + head_ - shift<K>() + first_ * unit_stride(K);
    UNROLL for (int u = 0; u < kUnits; ++u, unit += line_threads * unit_stride(K)) {
      const T* const from = unit + skipped<Op, K>(line_.scalars, index(u));
      if constexpr (kVectorized) {
        values.vecs[u] = Held::filled(kPadding);
        if (inside(u)) values.vecs[u] = Held::load(from);
      } else {
        T element = from_float<T>(kPadding);
        if (inside(u)) element = *from;
        values.vecs[u / 4].words[u % 4] = __float_as_uint(to_float(element));
      }
    }
    T edge = from_float<T>(kPadding);
    if (has_edge_) edge = start[edge_];
    values.edge = to_float(edge);
  }

  // Each unit ends in the vector that the next thread has read, so L1 serves these loads. Mixed in
  // with the first ones, they would leave a thread only one trip to memory at a time.
  template <int K, class T>
  __device__ void realign(Values<T>& values) const {
    const int by = shift<K>();
    if (by == 0) return;
    const T* next = start_of<K>(line_) + head_ - by + (first_ + 1) * kVecSize;
    UNROLL for (int u = 0; u < kUnits; ++u, next += line_threads * kVecSize) {
      auto& vec = values.vecs[u];
      vec = vec.joined(inside(u) ? Values<T>::Held::load(next) : vec, by);
    }
  }

  template <int K, bool kStreaming>
  __device__ void write(const typename Op::Factor (&factors)[kLines]) const {
    using T = Nth<K, typename Op::Outputs>;
    const auto result = [&](int i, const Element<kInputs<Op>>& in) {
      return Op::apply(factors[i % kLines], in, line(i % kLines))[K];
    };
    T* const start = start_of<kInputs<Op> + K>(line_);
    const i64 step = unit_stride(kInputs<Op> + K);
    T* unit = start + head_ + first_ * step;
    UNROLL for (int u = 0; u < kUnits; ++u, unit += line_threads * step) {
      if (!inside(u)) continue;
      T* const to = unit + skipped<Op, kInputs<Op> + K>(line_.scalars, index(u));
      if constexpr (kVectorized) {
        const auto vec = Vec<T, kVecSize>::of([&](int i) { return result(i, element(u, i)); });
        kStreaming ? vec.store_streaming(to) : vec.store(to);
      } else {
        *to = from_float<T>(result(0, element(u, 0)));
      }
    }
    if (has_edge_) start[edge_] = from_float<T>(result(0, edge()));
  }

  Line<Op> line_;  // the thread's first
  const Places<Op>& to_next_line_;
  i64 units_;     // in the whole line
  int head_ = 0;  // elements before the row's first 16-byte boundary
  i64 edge_ = 0;  // the element of the head or tail that falls to this thread, if below the size
  i64 first_;     // this thread's first unit of the tile
  int left_;      // units from there to the tile's end
  bool has_edge_;
  Tuple<Values, typename Op::Inputs> inputs_;
};
