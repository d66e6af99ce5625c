// Which vectors of a panel a thread of a block group takes.
//
// A slab is a matrix whose columns are lines, and a panel is a slab or a strip of one. At each step
// the group covers some runs of the panel, with a vector for each thread. The step is such that all
// of a thread's vectors cross the same lines, and lie alike between sector boundaries.
//
// A whole slab is one stretch of memory, cut into a run for each warp. A strip has a run in each
// row. A sector that two blocks write is slow, so a strip writes the sectors that end in its own
// columns, and also adds up the `overlap` before them. For the first strip those are the end of
// the row above.
#pragma once

#include "../policy.cuh"

constexpr int kCooperativeBlock = 512;

// The operands are one or two inputs and one output, all of one type.
template <class Op>
struct CooperativeShape {
  Places<Op> slab, run, step;  // strides, in elements
  Places<Op> span;             // of a slab
  i64 columns, strips, panels;
  i64 own, overlap;    // elements of a run
  i64 runs, run_vecs;  // runs in a block, and vectors in each: an even number
  i64 lines;           // of a panel, with the overlap
  i64 splits;          // how many blocks share a panel
  i64 quota;           // how many of its lines one of them adds up
  i64 batches;         // of steps
  typename Op::Scalars scalars;
};

// A thread's vectors of one tensor.
template <class T>
struct Trail {
  static constexpr int kVecSize = 16 / sizeof(T);
  T* first;
  int head;  // elements of the first vector that lie before the slab
  int end;   // where the slab ends, if the vectors were side by side

  // From the start of a step's vector to that end.
  __device__ int left(int step) const { return end - step * kVecSize; }
};

template <class Op>
class Partition {
  using T = Nth<0, typename Op::Inputs>;
  static constexpr int kOut = kInputs<Op>;
  static constexpr int kVecSize = 16 / sizeof(T), kSector = 2 * kVecSize, kCacheLine = 8 * kVecSize;

 public:
  int run;  // of the block's
  int at;   // where the thread's vectors start in their runs: before them, if those are ragged
  int first_line;  // the line that the block's first run starts in

  __device__ Partition(const CooperativeShape<Op>& shape, u32 panel, int split) : shape_(shape) {
    const bool whole = shape.strips == 1;
    run = threadIdx.x / u32(shape.run_vecs);
    slab_ = panel / u32(shape.strips);
    row_ = split * int(shape.runs) + run;
    const i64 origin = slab_ * shape.slab[kOut], first = panel % u32(shape.strips) * shape.own;
    const i64 start = whole ? -(origin & (kCacheLine - 1)) : first - shape.overlap;
    const int ragged = (origin + row_ * shape.run[kOut] + start) & (kSector - 1);
    at = int(threadIdx.x % u32(shape.run_vecs)) * kVecSize - ragged;
    column_ = start + at;

    const i64 to_step = shape.step[kOut] - row_ * shape.run[kOut];
    own_ = min(shape.own, whole ? to_step : shape.columns - first);
    const bool idle = to_step <= 0 || run >= shape.runs || panel >= shape.panels;
    if (idle) own_ = -kCacheLine;  // Before any of its vectors, so it reads and writes none.
    const u32 block_start = split * shape.runs * shape.own + start + kCacheLine * shape.lines;
    first_line = whole ? block_start % u32(shape.lines) : 0;
  }

  // Of the panel's, the one that the thread's vectors start in.
  __device__ int line() const {
    return u32(first_line + run * length() + at + kSector * lines()) % lines();
  }
  __device__ int length() const { return shape_.own + shape_.overlap; }
  __device__ bool adds() const { return at < own_ + int(shape_.overlap); }

  // Of the thread's first vector, in the slab of an operand.
  __device__ i64 position(int of) const { return row_ * shape_.run[of] + column_; }

  // How far past a sector boundary an input lies where out is at one.
  __device__ int shift(const T* tensor, int of) const {
    return elements_to(tensor + slab_ * shape_.slab[of] + position(of) - at) % kSector;
  }

  __device__ Trail<const T> reads(const T* tensor, int of, int shift) const {
    return trail(tensor, of, position(of) - shift, at - shift < own_ + int(shape_.overlap));
  }

  __device__ Trail<T> writes(T* out) const {
    // The last element of the vector's sector, counted from the run's own columns.
    const int last = at + (threadIdx.x % 2 ? kVecSize : kSector) - 1 - int(shape_.overlap);
    return trail(out, kOut, position(kOut), last >= 0 && last < own_);
  }

 private:
  __device__ u32 lines() const { return shape_.lines; }

  template <class Element>
  __device__ Trail<Element> trail(Element* tensor, int of, i64 first, bool live) const {
    Trail<Element> trail = {tensor + slab_ * shape_.slab[of] + first, int(max(-first, i64(0)))};
    if (const i64 left = shape_.span[of] - first; live && left > 0) {
      const i64 steps = left / shape_.step[of];
      trail.end = steps * kVecSize + min(left - steps * shape_.step[of], i64(kVecSize));
    }
    return trail;
  }

  const CooperativeShape<Op>& shape_;
  u32 slab_;
  int row_;  // the run, counted through the group
  i64 column_;
  int own_;
};
