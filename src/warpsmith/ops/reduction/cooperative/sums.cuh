// What a thread does with its vectors of one panel: it adds them up, learns the group's totals,
// and maps them. `ColumnSums` serves any layout, and `RowSums` any policy.
#pragma once

#include "pipeline.cuh"
#include "grid_reduce.cuh"
#include "../results.cuh"

template <class T>
__device__ __noinline__ void store_part(Vec<T> vec, T* to, int begin, int end) {
  UNROLL for (int i = 0; i < Vec<T>::kSize; ++i) {
    if (i >= begin && i < end) to[i] = from_float<T>(vec[i]);
  }
}

// A thread's vectors cross several lines, and it does not know where in them it is.
template <class Op>
class ColumnSums {
  using T = Nth<0, typename Op::Inputs>;
  static constexpr int kVecSize = Vec<T>::kSize;
  static_assert(kPadded<Op>, "the cooperative kernel needs Op::kPadding, or aligned rows");

 public:
  __device__ ColumnSums(const LineTensors<Op>&, const CooperativeShape<Op>& shape, u32, u32)
      : shape_(shape) {}

  template <int kSteps>
  __device__ void add(const StepInputs<Op> (&steps)[kSteps], int) {
    UNROLL for (int i = 0; i < kVecSize; ++i) {
      const auto each = [&](auto visit) { UNROLL for (const auto& step : steps) visit(step[i]); };
      Op::add(states_[i], each, AnyLine{shape_.scalars});
    }
  }

  __device__ void send(const GridReduce<Op>& grid, const Partition<Op>& share, int split) const {
    grid.send(states_, share, split);
  }

  __device__ void receive(const GridReduce<Op>& grid, const Partition<Op>& share, int split) {
    int line = share.line();
    grid.receive(split);
    UNROLL for (int i = 0; i < kVecSize; ++i) {
      factors_[i] = Op::finish(grid.state(line), AnyLine{shape_.scalars});
      line = line + 1 < int(shape_.lines) ? line + 1 : 0;
    }
    __syncthreads();
  }

  // Maps a vector, and writes it from `begin` up to `end`, which may lie anywhere. Don't clamp that
  // to the vector: ptxas 13.0 miscompiles a test of the clamped number for equality.
  __device__ void write(const StepInputs<Op>& vecs, int, T* to, int begin, int end) const {
    const auto results = Vec<T>::of(
        [&](int i) { return Op::apply(factors_[i], vecs[i], AnyLine{shape_.scalars})[0]; });
    if (begin == 0 && end >= kVecSize) {
      results.store_streaming(to);
    } else if (begin < end) {
      store_part(results, to, begin, end);
    }
  }

 private:
  struct AnyLine {
    const typename Op::Scalars& scalars;
  };

  const CooperativeShape<Op>& shape_;
  typename Op::State states_[kVecSize] = {};
  typename Op::Factor factors_[kVecSize];
};

template <class Op, int kRank>
struct RowShape : CooperativeShape<Op> {
  Axis<Op> along, across[kRank];
};

// The panel is one row of whole, aligned vectors. A thread knows its place in it, so the policy may
// have lookups and results, and needs no padding.
template <class Op>
class RowSums {
  using T = Nth<0, typename Op::Inputs>;
  static constexpr int kVecSize = Vec<T>::kSize;

 public:
  template <int kRank>
  __device__ RowSums(const LineTensors<Op>& tensors, const RowShape<Op, kRank>& shape, u32 panel,
                     u32 split)
      : line_{tensors, shape.along, shape.scalars, locate(shape.across, panel), panel},
        step_(shape.step[0]),
        first_(Partition<Op>(shape, panel, split).position(0)) {}

  template <int kSteps>
  __device__ void add(const StepInputs<Op> (&steps)[kSteps], int first) {
    const auto each = [&](auto visit) {
      UNROLL for (int step = 0; step < kSteps; ++step) {
        if (!kPadded<Op> && !inside(first + step)) continue;
        UNROLL for (int i = 0; i < kVecSize; ++i) {
          visit(element(steps[step], index(first + step), i));
        }
      }
    };
    Op::add(state_, each, line_);
  }

  __device__ void send(const GridReduce<Op>& grid, const Partition<Op>&, int split) const {
    grid.send_row(state_, split);
  }

  __device__ void receive(const GridReduce<Op>& grid, const Partition<Op>&, int split) {
    factor_[0] = Op::finish(grid.receive_row(), line_);
    if (split == 0 && threadIdx.x == 0) write_results(line_, factor_);
  }

  // With no branch around them, the lookups of several vectors are in flight together.
  __device__ void write(const StepInputs<Op>& vecs, int step, T* to, int, int) const {
    const u32 start = inside(step) ? index(step) : 0;
    const auto results =
        Vec<T>::of([&](int i) { return Op::apply(factor_[0], element(vecs, start, i), line_)[0]; });
    if (inside(step)) results.store_streaming(to + skipped<Op, kInputs<Op>>(line_.scalars, start));
  }

 private:
  __device__ u32 index(int step) const { return first_ + step * step_; }
  __device__ bool inside(int step) const { return index(step) < u32(line_.along.size); }

  // The mask tells the compiler that a vector's elements share the upper bits of their indices.
  __device__ static Element<kInputs<Op>> element(const StepInputs<Op>& vecs, u32 start, int i) {
    return {vecs[i], i64(start & -kVecSize) + i};
  }

  const Line<Op> line_;
  const u32 step_, first_;  // which wraps around, if the first vector lies before the row
  typename Op::State state_ = {};
  typename Op::Factor factor_[1];
};
