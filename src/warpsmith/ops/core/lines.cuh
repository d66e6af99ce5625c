// The kernels under l1_normalize and logsumexp: reduce each line, then map its elements.
//
//   resident   reduces and maps a line that fits in the registers of a block or a cluster
//   reduce     streams through a line of any length, and leaves its result or a partial state
//   merge      turns the partial states of a split line into its result
//   apply      maps a line with what is known about it
//
// These hold their elements in registers. staged.cuh does the same jobs through shared memory, and
// short_lines.cuh with a thread for each line. crews.cuh does that of `resident` for longer lines.
//
// An operator `Op` gives the types T, Grad and Line, and what its kernels ask for:
//
//   kPadding, kReadsGrad           an x that changes no state; whether grad is read beside x
//   State, Total, add<N>           a running reduction with `+`, and a wider one for `merge`
//   result(state, scalars)         what is kept of a line, in results(tensors)
//   Factor                         what `apply` needs: `result`, or factor(tensors, line, grad)
//   apply(factor, x, grad)         one element of the output
//
// Plans make room for a State of 8 bytes, or of the operator's `state_bytes`, and for a Total or a
// result of 16. Where `factor` reads an earlier launch's result it must not use __ldg: see
// ptx::await_leader.
#ifndef WARPSMITH_LINES_CUH
#define WARPSMITH_LINES_CUH

#include "crews.cuh"
#include "line_sums.cuh"
#include "short_lines.cuh"
#include "staged.cuh"

// Leaves the sum of one state for each block of the cluster in every thread.
template <class State, class Mail>
__device__ State sum_cluster(State state, Mail& mail, int rank, int blocks) {
  auto words = __builtin_bit_cast(Words<State>, state);
  mail.exchange(words.at, rank, blocks);
  State total;
  for (int block = 0; block < blocks; ++block) {
    UNROLL for (int i = 0; i < sizeof(State) / 4; ++i) words.at[i] = mail.from[block][i];
    total = total + __builtin_bit_cast(State, words);
  }
  return total;
}

template <class Op, Walk kWalk, int kPacks, int kRank, bool kClustered>
__global__ void __launch_bounds__(512)
    resident(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kPacks>;
  static_assert(Tile::kRows || !kClustered);
  __shared__ ptx::ClusterMail<sizeof(typename Op::State) / 4> mail;
  if constexpr (kClustered) mail.open(shape.splits);
  Tile tile(tensors, shape, blockIdx.x);
  tile.load(tile.split);
  typename Op::State states[Tile::kLines];
  tile.add_to(states);
  sum_members<true, Tile>(states);
  if constexpr (kClustered) states[0] = sum_cluster(states[0], mail, tile.split, shape.splits);

  typename Op::Factor factors[Tile::kLines];
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    factors[line] = Op::result(states[line], shape.scalars);
  }
  tile.keep_packed();
  tile.template store<true>(factors);
}

template <class Op, Walk kWalk, int kPacks, int kRank>
__global__ void __launch_bounds__(512)
    reduce(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kPacks>;
  ptx::admit_follower();
  Tile tile(tensors, shape, blockIdx.x);
  typename Op::State states[Tile::kLines];
  NO_UNROLL for (int step = 0; step < int(shape.tiles); ++step) {
    tile.load(tile.split * shape.tiles + step);
    tile.add_to(states);
  }
  sum_members<false, Tile>(states);
  if (tile.member > 0 || !tile.live) return;

  const i64 stride = shape.across[0].stride.line;
  if (shape.splits > 1) {
    auto* const partials = partial_states(tensors, shape.lines) + tile.split * shape.lines;
    UNROLL for (int line = 0; line < Tile::kLines; ++line) {
      partials[tile.at.line + line * stride] = states[line];
    }
    return;
  }
  using Result = decltype(Op::result(states[0], shape.scalars));
  static_assert(sizeof(Result) <= kResultBytes, "Op::result is larger than plans allow");
  struct alignas(Tile::kLines > 1 ? 16 : alignof(Result)) Results {
    Result of[Tile::kLines];
  } results;
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    results.of[line] = Op::result(states[line], shape.scalars);
  }
  Result* const first = Op::results(tensors) + tile.at.line;
  if (kWalk == kColumnPacks && stride == 1) {
    *reinterpret_cast<Results*>(first) = results;
  } else {
    UNROLL for (int line = 0; line < Tile::kLines; ++line) {
      first[line * stride] = results.of[line];
    }
  }
}

struct MergeShape {
  i64 lines, splits;
  Scalars scalars;
};

// threadIdx.x picks the line, and threadIdx.y the splits.
template <class Op>
__global__ void merge(const LineTensors<Op> tensors, const MergeShape shape) {
  using Total = typename Op::Total;
  static_assert(sizeof(Total) <= kTotalBytes, "Op::Total is larger than plans allow");
  const i64 line = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const auto* const partials = partial_states(tensors, shape.lines) + line;
  ptx::admit_follower();
  ptx::await_leader();
  Total total[1];
  if (line < shape.lines) {
    _Pragma("unroll 4") for (i64 split = threadIdx.y; split < shape.splits; split += blockDim.y) {
      total[0] = total[0] + Total(partials[split * shape.lines]);
    }
  }
  sum_columns<false>(total, ptx::shared_memory<Total>());
  if (threadIdx.y == 0 && line < shape.lines) {
    Op::results(tensors)[line] = Op::result(total[0], shape.scalars);
  }
}

template <class Op, Walk kWalk, int kPacks, int kRank>
__global__ void __launch_bounds__(512)
    apply(const LineTensors<Op> tensors, const LineShape<kRank> shape) {
  using Tile = LineTile<Op, kWalk, kPacks>;
  // From the last block to the first: what a reduction read last is still in L2.
  Tile tile(tensors, shape, gridDim.x - 1 - blockIdx.x);
  if (!tile.live) return;
  tile.load(tile.split);
  ptx::await_leader();
  typename Op::Factor factors[Tile::kLines];
  const Places& stride = shape.across[0].stride;
  UNROLL for (int line = 0; line < Tile::kLines; ++line) {
    factors[line] =
        Op::factor(tensors, tile.at.line + line * stride.line, tile.at.grad + line * stride.grad);
  }
  tile.template store<false>(factors);
}

#endif
