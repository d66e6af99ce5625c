// The kernel for lines so short that a thread takes several. It does what `resident` does if it
// both reduces and applies; else `reduce` or `apply`. A warp's accesses don't coalesce within an
// instruction, but L1 gathers them. With next to nothing to set up, it is the quickest to start.
#pragma once

#include "../results.cuh"

constexpr int kPerThreadBlock = 256;

template <class Op, int kRank>
struct PerThreadShape {
  Axis<Op> along, across[kRank];
  i64 lines;
  typename Op::Scalars scalars;
};

// A line is kPieces pieces of kWidth neighbouring elements.
template <class Op, int kPieces, int kWidth>
class ShortLine {
 public:
  __device__ void load(const Line<Op>& line) {
    UNROLL for (int p = 0; p < kPieces; ++p) {
      for_each<kInputs<Op>>([&]<int K>(Int<K>) { get<K>(pieces_[p]) = piece<K>(line, p); });
    }
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
    UNROLL for (int i = 0; i < kPieces * kWidth; ++i) visit(element(i));
  }

  __device__ void store(const typename Op::Factor& factor, const Line<Op>& line) const {
    UNROLL for (int p = 0; p < kPieces; ++p) {
      for_each<kOutputs<Op>>([&]<int K>(Int<K>) {
        using T = Nth<K, typename Op::Outputs>;
        Piece<T> values;
        UNROLL for (int i = 0; i < kWidth; ++i) {
          values.at[i] = from_float<T>(Op::apply(factor, element(p * kWidth + i), line)[K]);
        }
        piece<kInputs<Op> + K>(line, p) = values;
      });
    }
  }

 private:
  template <class T>
  struct alignas(kWidth * sizeof(T)) Piece {
    T at[kWidth];
  };

  template <int K>
  __device__ static auto& piece(const Line<Op>& line, int p) {
    auto* const first = start_of<K>(line) + p * (kWidth > 1 ? kWidth : line.along.stride[K]);
    return *reinterpret_cast<Piece<Nth<K, Operands<Op>>>*>(first);
  }

  __device__ Element<kInputs<Op>> element(int i) const {
    Element<kInputs<Op>> in;
    in.index = i;
    for_each<kInputs<Op>>(
        [&]<int K>(Int<K>) { in.of[K] = to_float(get<K>(pieces_[i / kWidth]).at[i % kWidth]); });
    return in;
  }

  Tuple<Piece, typename Op::Inputs> pieces_[kPieces];
};

// A thread takes kLines lines.
template <class Op, int kPieces, int kWidth, int kLines, int kRank, bool kReduces, bool kApplies>
__global__ void __launch_bounds__(kPerThreadBlock)
    per_thread(const LineTensors<Op> tensors, const PerThreadShape<Op, kRank> shape) {
  const u32 first = blockIdx.x * (kPerThreadBlock * kLines) + threadIdx.x, lines = shape.lines;
  const auto line = [&](int k) -> Line<Op> {
    const u32 number = min(first + k * kPerThreadBlock, lines - 1);
    return {tensors, shape.along, shape.scalars, locate(shape.across, number), number};
  };

  ShortLine<Op, kPieces, kWidth> held[kLines];
  typename Op::Factor factors[kLines][1];
  UNROLL for (int k = 0; k < kLines; ++k) {
    held[k].load(line(k));
    if constexpr (!kReduces) factors[k][0] = factor_of(line(k));
  }

  UNROLL for (int k = 0; k < kLines; ++k) {
    if constexpr (kReduces) {
      typename Op::State state = {};
      Op::add(state, [&](auto visit) { held[k].each(visit); }, line(k));
      factors[k][0] = Op::finish(state, line(k));
    }
    // Only the stores wait for this test, so that the arithmetic of a thread's lines overlaps.
    if (first + k * kPerThreadBlock >= lines) continue;
    if constexpr (kReduces && !kApplies && kOutputs<Op>) stored_factor(line(k)) = factors[k][0];
    if constexpr (kReduces) write_results(line(k), factors[k]);
    if constexpr (kApplies) held[k].store(factors[k][0], line(k));
  }
}
