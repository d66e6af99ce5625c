// The kernel for lines so short that a thread takes several. It does what `resident` does if it
// both reduces and applies; else `reduce` or `apply`. A warp's accesses don't coalesce within an
// instruction, but L1 gathers them. With next to nothing to set up, it is the quickest to start.
#pragma once

#include "../policy.cuh"

constexpr int kPerThreadBlock = 256;

template <int kRank>
struct PerThreadShape {
  i64 lines;
  Scalars scalars;
  Axis along, across[kRank];

  __device__ Places locate(u32 line) const {
    Places at = {};
    UNROLL for (int a = 0; a < kRank; ++a) {
      const auto& [size, stride] = across[a];
      const u32 index = a + 1 < kRank ? line % u32(size) : line;
      if (a + 1 < kRank) line /= u32(size);
      at = at.moved(stride, index);
    }
    return at;
  }
};

// A line is kPieces pieces of kWidth neighbouring elements, and a thread takes kLines lines.
template <class Op, int kPieces, int kWidth, int kLines, int kRank, bool kReduces, bool kApplies>
__global__ void __launch_bounds__(kPerThreadBlock)
    per_thread(const LineTensors<Op> tensors, const PerThreadShape<kRank> shape) {
  using T = typename Op::T;
  struct alignas(kWidth * sizeof(T)) Piece {
    T at[kWidth];
  };
  const auto piece = [](auto* line, i64 stride, int index) {
    return line + index * (kWidth > 1 ? kWidth : stride);
  };
  const u32 first = blockIdx.x * (kPerThreadBlock * kLines) + threadIdx.x, lines = shape.lines;

  Places at[kLines];
  Piece x[kLines][kPieces], grad[kLines][kPieces];
  typename Op::Factor factors[kLines];
  UNROLL for (int k = 0; k < kLines; ++k) {
    at[k] = shape.locate(min(first + k * kPerThreadBlock, lines - 1));
    UNROLL for (int p = 0; p < kPieces; ++p) {
      x[k][p] =
          *reinterpret_cast<const Piece*>(piece(tensors.x + at[k].x, shape.along.stride.x, p));
      if constexpr (Op::kReadsGrad) {
        grad[k][p] = *reinterpret_cast<const Piece*>(
            piece(tensors.grad + at[k].grad, shape.along.stride.grad, p));
      }
    }
    if constexpr (!kReduces) factors[k] = Op::factor(tensors, at[k].line, at[k].grad);
  }

  UNROLL for (int k = 0; k < kLines; ++k) {
    const auto x_at = [&](int i) { return to_float(x[k][i / kWidth].at[i % kWidth]); };
    const auto grad_at = [&](int i) {
      return Op::kReadsGrad ? to_float(grad[k][i / kWidth].at[i % kWidth]) : 0.0f;
    };
    if constexpr (kReduces) {
      typename Op::State state;
      Op::template add<kPieces * kWidth>(state, x_at, grad_at);
      factors[k] = Op::result(state, shape.scalars);
    }
    if (first + k * kPerThreadBlock >= lines) continue;
    if constexpr (kApplies) {
      UNROLL for (int p = 0; p < kPieces; ++p) {
        Piece results;
        UNROLL for (int i = p * kWidth; i < (p + 1) * kWidth; ++i) {
          results.at[i % kWidth] = from_float<T>(Op::apply(factors[k], x_at(i), grad_at(i)));
        }
        *reinterpret_cast<Piece*>(piece(tensors.out + at[k].out, shape.along.stride.out, p)) =
            results;
      }
    } else {
      Op::results(tensors)[at[k].line] = factors[k];
    }
  }
}
