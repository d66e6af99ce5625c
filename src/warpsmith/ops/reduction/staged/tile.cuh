// A tile of lines in shared memory, where it does not matter how they are aligned.
//
// The tile is a box. In each tensor it is some runs of neighbouring elements, which start anywhere.
// A run keeps its place between 16-byte boundaries in shared memory, so it moves in whole vectors.
#pragma once

#include "../policy.cuh"
#include "../../device/warp.cuh"

// Inner and outer tell lines apart. A line covers its layers too, which only a reduction can have.
enum : int { kInner, kAlong, kOuter, kLayers, kAxes };

// Divides by a multiplication. The number times the divisor must be under 2^31.
struct Divisor {
  i64 value, inverse;

  __device__ int quotient(u32 number) const { return __umulhi(2 * number, inverse); }
};

// One tensor's part of a tile. All is counted in elements.
struct Staging {
  i64 span;          // of the whole tensor
  i64 start;         // in shared memory
  i64 pitch[kAxes];  // likewise
  i64 cuts[kAxes];   // 1 for the axis that leads from run to run, if any
  i64 run_stride, run_pitch;
  Divisor vecs;  // the most that a run can touch
  i64 period;    // a thread takes one vector of runs so far apart, which lie alike; 0 for long runs
};

template <class Op>
struct StagedShape {
  Axis<Op> axes[kAxes];
  i64 box[kAxes], boxes[kAxes];  // a tile's size, and how many tiles cover each axis
  Divisor width;                 // box[kInner]
  // A sector that two blocks write costs the memory many times one that is written whole. So tiles
  // overlap by `overlap` lines, and each writes the sectors that start in the rest of it.
  i64 overlap;
  Divisor line_threads;
  // Layered lines of whole vectors would all start in a few banks. So each takes the words of a
  // vector in its own order, by flipping some of these bits of their address.
  i64 swizzle;
  // For the inputs and the output, which takes the place of the first if they lie alike.
  Staging stagings[kInputs<Op> + kOutputs<Op>];
  i64 states_start;  // in bytes of shared memory
  i64 lines;
  i64 splits;  // how many blocks share a line
  i64 tiles;   // how many tiles each of them takes
  typename Op::Scalars scalars;
};

// The sectors, of `size` elements, that start from `begin` up to `end` in each run.
struct Sectors {
  int size, begin, end;

  // For the vector at `address`, which starts `at` elements into its run.
  template <class T>
  __device__ bool include(T* address, int at) const {
    const int start = at - (elements_to(address) & max(size - 1, 0));
    return start >= begin && start < end;
  }
};

// T is Element, or that with const.
template <class Element, class T>
struct Runs {
  static constexpr int kVecSize = 16 / sizeof(T);
  const Staging& staging;
  T* global;
  int shared;  // where the first element lies there
  int count = 1, length = 1;

  __device__ Runs(const Staging& staging, T* first, const int (&extent)[kAxes])
      : staging(staging), global(first) {
    shared = int(staging.start) + elements_to(first) % kVecSize;
    UNROLL for (int a = 0; a < kAxes; ++a) {
      count += (extent[a] - 1) * int(staging.cuts[a]);
      length += (extent[a] - 1) * int(staging.pitch[a]) * (1 - int(staging.cuts[a]));
    }
  }

  // A ragged tail brings along what follows it, unless that lies past the `end` of the tensor.
  __device__ void start_loading(T* end) const {
    if (global + (count - 1) * staging.run_stride + length + kVecSize <= end) {
      return each_vec([](T* from, Element* to, int, int) { ptx::start_copy(to, from); });
    }
    each_vec([&](T* from, Element* to, int, int size) {
      if (from + kVecSize <= end) return ptx::start_copy(to, from);
      NO_UNROLL for (int i = 0; i < size; ++i) to[i] = from[i];
    });
  }

  __device__ void store(Sectors sectors) const {
    each_vec([&](T* to, T* from, int at, int size) {
      const uint4 vec = *reinterpret_cast<const uint4*>(from);
      if (at >= 0 && size == kVecSize && sectors.include(to, at)) {
        __stwb(reinterpret_cast<uint4*>(to), vec);
      }
    });
    const bool heads = sectors.begin < 0, tails = sectors.end >= length;
    const T* const results = ptx::shared_memory<T>();
    if (!(heads || tails) || (shared | length | int(staging.run_pitch)) % kVecSize == 0) return;
    // The rest of a ragged head or tail belongs to other tiles.
    for (u32 i = block_thread(); i < count * 2 * kVecSize; i += block_threads()) {
      const int run = i / (2 * kVecSize), first = shared + run * int(staging.run_pitch);
      const int head = -first & (kVecSize - 1), edge = i % (2 * kVecSize);
      const int at = edge < head ? edge : edge + (max(length - head, 0) & -kVecSize);
      if (at < length && (edge < head ? heads : tails))
        global[run * staging.run_stride + at] = results[first + at];
    }
  }

 private:
  // visit(global, shared, at, size) sees each vector that a run touches. The vector starts `at`
  // elements into the run, which is negative for a ragged head, and the run covers it up to `size`.
  template <class Visit>
  __device__ void each_vec(Visit visit) const {
    constexpr int kDepth = 4;  // Visits that need not wait for each other.
    const int pitch = staging.run_pitch, vecs = staging.vecs.value, period = staging.period;
    const auto start_of = [&](int run, int vec) {
      const int first = shared + run * pitch, at = vec * kVecSize - (first & (kVecSize - 1));
      return Spot{global + run * staging.run_stride + at,
                  ptx::shared_memory<Element>() + first + at, at};
    };
    if (period == 0) {
      const int step = block_threads() * kVecSize;
      NO_UNROLL for (int run = 0; run < count; ++run) {
        auto [from, to, at] = start_of(run, block_thread());
        const auto visit_next = [&] {
          visit(from, to, at, kVecSize);
          at += step, from += step, to += step;
        };
        NO_UNROLL while (at + (kDepth - 1) * step + kVecSize <= length) {
          UNROLL for (int i = 0; i < kDepth; ++i) visit_next();
        }
        NO_UNROLL while (at + kVecSize <= length) visit_next();
        if (at < length) visit(from, to, at, length - at);
      }
      return;
    }
    const i64 step = period * staging.run_stride;
    NO_UNROLL for (int i = block_thread(); i < period * vecs; i += block_threads()) {
      int run = staging.vecs.quotient(i);
      auto [from, to, at] = start_of(run, i - run * vecs);
      if (at >= length) continue;
      const auto visit_next = [&] {
        visit(from, to, at, min(length - at, kVecSize));
        run += period, from += step, to += period * pitch;
      };
      NO_UNROLL while (run + (kDepth - 1) * period < count) {
        UNROLL for (int k = 0; k < kDepth; ++k) visit_next();
      }
      NO_UNROLL while (run < count) visit_next();
    }
  }

  struct Spot {
    T* global;
    Element* shared;
    int at;
  };
};

// A line has exactly kLength elements in each layer and one thread; or anything if kLength is 0.
template <class Op, bool kThreadsAlong, int kLength = 0, bool kLayered = false>
class StagedTile {
  using T = Nth<0, typename Op::Inputs>;  // and that of every other input, and of the one output
  static constexpr int kOut = kInputs<Op>;

 public:
  static constexpr bool kRows = kThreadsAlong;
  static constexpr int kBatch = 16;  // More elements at once would not fit in the registers.

  __device__ static int line_thread() { return kLength ? 0 : kRows ? threadIdx.x : threadIdx.y; }
  __device__ static int line_threads() { return kLength ? 1 : kRows ? blockDim.x : blockDim.y; }
  __device__ static int block_line() { return kRows ? threadIdx.y : threadIdx.x; }
  __device__ static int block_lines() { return kRows ? blockDim.y : blockDim.x; }

  // The tile's index along each axis.
  __device__ StagedTile(const LineTensors<Op>& tensors, const StagedShape<Op>& shape, u32 inner,
                        u32 along, u32 outer)
      : tensors_(tensors), shape_(shape), inner_(inner), box_(shape, {inner, along, outer, 0}) {}

  __device__ int lines() const { return box_.extent[kInner] * box_.extent[kOuter]; }

  // One of the tile's `lines()`, as it lies in the tensors.
  __device__ Line<Op> line_at(int line) const {
    const auto [inner, outer] = locate(line);
    const auto& [across, along, down, layers] = shape_.axes;
    const i64 number = (box_.first[kOuter] + outer) * across.size + box_.first[kInner] + inner;
    return {tensors_, along, shape_.scalars,
            box_.first_line.moved(across.stride, inner).moved(down.stride, outer), number};
  }

  __device__ void start_loading() const {
    UNROLL for (int k = 0; k < kInputs<Op>; ++k) {
      runs_of(k).start_loading(static_cast<T*>(tensors_.operands[k]) + shape_.stagings[k].span);
    }
  }

  __device__ void await_load() const {
    ptx::await_copies();
    __syncthreads();
  }

  template <class State>
  __device__ void add_to(State& state, int line) const {
    int layer = 0;
    NO_UNROLL do {
      Reader in = reader(line, layer);
      in_batches([&]<int N>(Int<N>) {
        const auto each = [&](auto visit) { UNROLL for (int i = 0; i < N; ++i) visit(in[i]); };
        Op::add(state, each, line_at(line));
        in.advance(N);
      });
    }
    while (kLayered && ++layer < box_.extent[kLayers]);
  }

  __device__ void apply(typename Op::Factor factor, int line) const {
    Reader in = reader(line);
    Cursor out = cursor(kOut, line);
    in_batches([&]<int N>(Int<N>) {
      // All reads come first: the compiler can't tell that the writes leave later ones alone.
      float results[N];
      UNROLL for (int i = 0; i < N; ++i) results[i] = Op::apply(factor, in[i], line_at(line))[0];
      UNROLL for (int i = 0; i < N; ++i) out.at(i) = from_float<T>(results[i]);
      in.advance(N), out.advance(N);
    });
  }

  __device__ void store() const {
    __syncthreads();
    runs_of<T>(kOut).store(own_sectors());
  }

 private:
  __device__ Sectors own_sectors() const {
    constexpr int kFar = 1 << 30;
    const int overlap = shape_.overlap;
    const bool first = !overlap || inner_ == 0,
               last = !overlap || inner_ + 1 == u32(shape_.boxes[kInner]);
    return {overlap, first ? -kFar : 0, last ? kFar : int(shape_.box[kInner]) - overlap};
  }

  struct Box {
    Places<Op> first_line = {}, at;  // where that line starts, and where the box does
    i64 first[kAxes];
    int extent[kAxes];

    __device__ Box(const StagedShape<Op>& shape, const u32 (&index)[kAxes]) {
      UNROLL for (int a = 0; a < kAxes; ++a) {
        const auto& [size, stride] = shape.axes[a];
        first[a] = i64(index[a]) * u32(shape.box[a] - (a == kInner ? shape.overlap : 0));
        extent[a] = min(shape.box[a], size - first[a]);
        if (a != kAlong) first_line = first_line.moved(stride, first[a]);
      }
      at = first_line.moved(shape.axes[kAlong].stride, first[kAlong]);
    }
  };

  // Steps through a thread's elements of one line.
  struct Cursor {
    char* first;
    u32 step, swizzle;  // in bytes

    __device__ T& at(int i) const {
      char* const start = ptx::shared_memory<char>();
      char* const place = first + i * step;
      return *reinterpret_cast<T*>(kLayered ? start + (u32(place - start) ^ swizzle) : place);
    }
    __device__ void advance(int count) { first += count * step; }
  };

  struct Spot {
    u32 inner, outer;
  };

  __device__ Spot locate(u32 line) const {
    const u32 outer = shape_.width.quotient(line);
    return {line - outer * u32(shape_.width.value), outer};
  }

  // The part of an input or of the output.
  template <class Access = const T>
  __device__ Runs<T, Access> runs_of(int k) const {
    return {shape_.stagings[k], static_cast<T*>(tensors_.operands[k]) + box_.at[k], box_.extent};
  }

  // Steps through the inputs together.
  struct Reader {
    Cursor inputs[kInputs<Op>];
    i64 index;

    __device__ Element<kInputs<Op>> operator[](int i) const {
      Element<kInputs<Op>> in;
      in.index = index + i * line_threads();
      UNROLL for (int k = 0; k < kInputs<Op>; ++k) in.of[k] = to_float(inputs[k].at(i));
      return in;
    }

    __device__ void advance(int count) {
      index += count * line_threads();
      UNROLL for (Cursor& input : inputs) input.advance(count);
    }
  };

  __device__ Reader reader(int line, int layer = 0) const {
    Reader reader;
    reader.index = box_.first[kAlong] + line_thread();
    UNROLL for (int k = 0; k < kInputs<Op>; ++k) reader.inputs[k] = cursor(k, line, layer);
    return reader;
  }

  __device__ Cursor cursor(int k, int line, int layer = 0) const {
    const auto [inner, outer] = locate(line);
    const auto runs = runs_of(k);
    const auto pitch = [&](int axis) { return int(runs.staging.pitch[axis]); };
    const int first = runs.shared + inner * pitch(kInner) + outer * pitch(kOuter) +
                      layer * pitch(kLayers) + line_thread() * pitch(kAlong);
    return {ptx::shared_memory<char>() + u32(first * sizeof(T)),
            u32(line_threads() * pitch(kAlong) * sizeof(T)),
            kLayered ? line / 2 & u32(shape_.swizzle) : 0};
  }

  // Covers a thread's elements of a line with batches whose sizes the compiler knows.
  template <class Batch>
  __device__ void in_batches(Batch batch) const {
    if constexpr (kLength) {
      UNROLL for (int i = 0; i < (kLength - 1) / kBatch; ++i) batch(Int<kBatch>{});
      batch(Int<(kLength - 1) % kBatch + 1>{});
    } else {
      int left =
          shape_.line_threads.quotient(box_.extent[kAlong] - line_thread() + line_threads() - 1);
      NO_UNROLL for (; left >= 8; left -= 8) batch(Int<8>{});
      if (left & 4) batch(Int<4>{});
      if (left & 2) batch(Int<2>{});
      if (left & 1) batch(Int<1>{});
    }
  }

  const LineTensors<Op>& tensors_;
  const StagedShape<Op>& shape_;
  const u32 inner_;
  const Box box_;
};
