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

struct StagedShape {
  Axis axes[kAxes];
  i64 box[kAxes], boxes[kAxes];  // a tile's size, and how many tiles cover each axis
  Divisor width;                 // box[kInner]
  // A sector that two blocks write costs the memory many times one that is written whole. So tiles
  // overlap by `overlap` lines, and each writes the sectors that start in the rest of it.
  i64 overlap;
  Divisor line_threads;
  // Layered lines of whole vectors would all start in a few banks. So each takes the words of a
  // vector in its own order, by flipping some of these bits of their address.
  i64 swizzle;
  Staging x, grad, out;  // out takes the place of x if they lie alike
  i64 states_start;      // in bytes of shared memory
  i64 lines;
  i64 splits;  // how many blocks share a line
  i64 tiles;   // how many tiles each of them takes
  Scalars scalars;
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
  using T = typename Op::T;

 public:
  static constexpr bool kRows = kThreadsAlong;

  __device__ static int line_thread() { return kLength ? 0 : kRows ? threadIdx.x : threadIdx.y; }
  __device__ static int line_threads() { return kLength ? 1 : kRows ? blockDim.x : blockDim.y; }
  __device__ static int block_line() { return kRows ? threadIdx.y : threadIdx.x; }
  __device__ static int block_lines() { return kRows ? blockDim.y : blockDim.x; }

  // The tile's index along each axis.
  __device__ StagedTile(const LineTensors<Op>& tensors, const StagedShape& shape, u32 inner,
                        u32 along, u32 outer)
      : tensors_(tensors),
        shape_(shape),
        inner_(inner),
        box_(shape, {inner, along, outer, 0}),
        x_(shape.x, tensors.x + box_.at.x, box_.extent),
        grad_(shape.grad, reinterpret_cast<const T*>(tensors.grad) + box_.at.grad, box_.extent),
        out_(shape.out, tensors.out + box_.at.out, box_.extent) {}

  __device__ int lines() const { return box_.extent[kInner] * box_.extent[kOuter]; }

  // Where a line starts in the tensors.
  __device__ Places at(int line) const {
    const auto [inner, outer] = locate(line);
    const Places &across = shape_.axes[kInner].stride, &down = shape_.axes[kOuter].stride;
    return {.grad = box_.at.grad + inner * across.grad + outer * down.grad,
            .line = box_.at.line + inner * across.line + outer * down.line};
  }

  __device__ void start_loading() const {
    x_.start_loading(tensors_.x + shape_.x.span);
    if constexpr (Op::kReadsGrad) grad_.start_loading(tensors_.grad + shape_.grad.span);
  }

  __device__ void await_load() const {
    ptx::await_copies();
    __syncthreads();
  }

  __device__ void add_to(typename Op::State& state, int line) const {
    int layer = 0;
    NO_UNROLL do {
      Cursor x = cursor(x_, line, layer), dy = cursor(grad_, line, layer);
      in_batches([&]<int N>(Count<N>) {
        Op::template add<N>(
            state, [&](int i) { return x[i]; },
            [&](int i) { return Op::kReadsGrad ? dy[i] : 0.0f; });
        x.advance(N), dy.advance(N);
      });
    }
    while (kLayered && ++layer < box_.extent[kLayers]);
  }

  __device__ void apply(typename Op::Factor factor, int line) const {
    Cursor x = cursor(x_, line), dy = cursor(grad_, line), out = cursor(out_, line);
    in_batches([&]<int N>(Count<N>) {
      // All reads come first: the compiler can't tell that the writes leave later ones alone.
      float results[N];
      UNROLL for (int i = 0; i < N; ++i) {
        results[i] = Op::apply(factor, x[i], Op::kReadsGrad ? dy[i] : 0.0f);
      }
      UNROLL for (int i = 0; i < N; ++i) out.at(i) = from_float<T>(results[i]);
      x.advance(N), dy.advance(N), out.advance(N);
    });
  }

  __device__ void store() const {
    __syncthreads();
    out_.store(own_sectors());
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
    Places at = {};
    int extent[kAxes];

    __device__ Box(const StagedShape& shape, const u32 (&index)[kAxes]) {
      UNROLL for (int a = 0; a < kAxes; ++a) {
        const auto& [size, stride] = shape.axes[a];
        const i64 first = i64(index[a]) * u32(shape.box[a] - (a == kInner ? shape.overlap : 0));
        extent[a] = min(shape.box[a], size - first);
        at = at.moved(stride, first);
      }
    }
  };

  // Steps through a thread's elements of one line.
  struct Cursor {
    u32 first, step, swizzle;  // in bytes

    __device__ T& at(int i) const {
      return *reinterpret_cast<T*>(ptx::shared_memory<char>() + (first + i * step ^ swizzle));
    }
    __device__ float operator[](int i) const { return to_float(at(i)); }
    __device__ void advance(int count) { first += count * step; }
  };

  template <int N>
  struct Count {};

  struct Spot {
    u32 inner, outer;
  };

  __device__ Spot locate(u32 line) const {
    const u32 outer = shape_.width.quotient(line);
    return {line - outer * u32(shape_.width.value), outer};
  }

  template <class AnyRuns>
  __device__ Cursor cursor(const AnyRuns& runs, int line, int layer = 0) const {
    const auto [inner, outer] = locate(line);
    const auto pitch = [&](int axis) { return int(runs.staging.pitch[axis]); };
    const int first = runs.shared + inner * pitch(kInner) + outer * pitch(kOuter) +
                      layer * pitch(kLayers) + line_thread() * pitch(kAlong);
    return {u32(first * sizeof(T)), u32(line_threads() * pitch(kAlong) * sizeof(T)),
            kLayered ? line / 2 & u32(shape_.swizzle) : 0};
  }

  // Covers a thread's elements of a line with batches whose sizes the compiler knows.
  template <class Batch>
  __device__ void in_batches(Batch batch) const {
    if constexpr (kLength) {
      batch(Count<kLength>{});
    } else {
      int left =
          shape_.line_threads.quotient(box_.extent[kAlong] - line_thread() + line_threads() - 1);
      NO_UNROLL for (; left >= 8; left -= 8) batch(Count<8>{});
      if (left & 4) batch(Count<4>{});
      if (left & 2) batch(Count<2>{});
      if (left & 1) batch(Count<1>{});
    }
  }

  const LineTensors<Op>& tensors_;
  const StagedShape& shape_;
  const u32 inner_;
  const Box box_;
  const Runs<T, const T> x_, grad_;
  const Runs<T, T> out_;
};
