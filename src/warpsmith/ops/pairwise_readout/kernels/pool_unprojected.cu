// The whole readout in one launch, for graphs so small that a launch of `project` would cost more
// than repeating its work costs each block.
//
// A block takes a node and all its edges, masked or not. The weights are the products' rows, and go
// from memory straight to registers. The edges are the columns, in kTiles tiles of eight, and their
// features and activations lie in shared memory. D and P have kBlocks and kPairBlocks blocks of 16,
// and H twice kHalfBlocks.
#include "pooling.cuh"

constexpr int kMostBlocks = 6, kWarps = 2 * kMostBlocks;

// 16 terms of eight edges, as an operand. It is converted once, and read by many warps.
template <class T>
struct Columns {
  using B = typename Mma<T>::B;
  using Piece = Either<kSame<T, float>, uint4, uint2>;
  static constexpr int kPieces = sizeof(B) / sizeof(Piece);
  struct Pieces {
    Piece at[kPieces];
  };

  Piece of_lanes[kPieces][kWarp];

  __device__ void store(Quad terms) {
    const B operand = Mma<T>::column(terms);
    const Pieces pieces = __builtin_bit_cast(Pieces, operand);
    UNROLL for (int k = 0; k < kPieces; ++k) of_lanes[k][threadIdx.x % kWarp] = pieces.at[k];
  }

  __device__ B load() const {
    Pieces pieces;
    UNROLL for (int k = 0; k < kPieces; ++k) pieces.at[k] = of_lanes[k][threadIdx.x % kWarp];
    return __builtin_bit_cast(B, pieces);
  }
};

// A lane's terms of 16 rows of weights, in blocks of 16 columns.
template <int kBlocks>
struct Rows {
  Quad upper[kBlocks], lower[kBlocks];

  // The last of the `rows` stands for any later one. Only the last kRagged blocks may reach past
  // the `columns`, and they get zeros there.
  template <bool kPacked, int kRagged, class Weight>
  __device__ void load(const Weight* weights, const Operand& matrix, int first, int rows,
                       int columns) {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    const auto quad = [&](int row, int block) {
      return load_quad<kPacked, true>(
          weights + min(row, rows - 1) * matrix.row_stride, 16 * block + 4 * t,
          block < kBlocks - kRagged ? 16 * kBlocks : columns, matrix.column_stride);
    };
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      upper[b] = quad(first + g, b), lower[b] = quad(first + g + 8, b);
    }
  }

  template <class T, int kTiles>
  __device__ void multiply(float (&sums)[kTiles][4], const Columns<T> (*edges)[kTiles]) const {
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      const auto weights = Mma<T>::rows(upper[b], lower[b]);
      UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        Mma<T>::multiply(sums[tile], weights, edges[b][tile].load());
      }
    }
  }

  // The products of the rows g and g + 8 with one vector, which is no work for the tensor cores.
  __device__ void dot(float (&sums)[2], const Quad* vector) const {
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      const Quad terms = vector[4 * b + threadIdx.x % 4];
      UNROLL for (int i = 0; i < 4; ++i) {
        sums[0] = fmaf(upper[b].at[i], terms.at[i], sums[0]);
        sums[1] = fmaf(lower[b].at[i], terms.at[i], sums[1]);
      }
    }
    UNROLL for (float& sum : sums) sum = warp_reduce(sum, Sum{}, 1, 4);
  }
};

template <class T, int kTiles, int kInputBlocks>
struct Shared {
  Columns<T> inputs[kInputBlocks][kTiles], activations[kWarps][kTiles];
  Quad handed_over[kWarps][kTiles][kWarp];  // to other lanes, or to another warp
  Quad self[4 * kMostBlocks];
  float pooled[16 * kMostBlocks];
};

// Four neighbours of the nodes and the weights load at once if kPacked.
template <class T, class Pair, bool kPackedPairs, class Mask, class Input, class Weight,
          bool kPacked, int kTiles, int kBlocks, int kPairBlocks, int kHalfBlocks, bool kWinners>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_unprojected(const Tensors tensors, const Shape shape) {
  auto& shared = *ptx::shared_memory<Shared<T, kTiles, kBlocks + kPairBlocks>>();
  const Inputs& in = tensors.in;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int nodes = shape.nodes, dim = shape.dim, hidden = shape.hidden;
  const int graph = blockIdx.x / nodes, i = blockIdx.x - graph * nodes;
  const Node<T, Pair, kPackedPairs> node(in, shape, graph, i);

  // All is latency here, so every load of the first layer leaves before any is awaited.
  const int unit = 16 * warp;
  const Weight* const w1 = static_cast<const Weight*>(in.w1);
  const i64 side = dim * shape.w1.column_stride;
  Rows<kBlocks> of_self, of_other;
  Rows<kPairBlocks> of_pair;
  of_self.template load<kPacked, 1>(w1, shape.w1, unit, hidden, dim);
  of_other.template load<kPacked, 1>(w1 + side, shape.w1, unit, hidden, dim);
  of_pair.template load<kPacked, 1>(w1 + 2 * side, shape.w1, unit, hidden, shape.pair_dim);

  // The warps share out the inputs: each has one tile, and every few of its blocks.
  constexpr int kEvery = kWarps / kTiles;
  const int tile = warp % kTiles, phase = warp / kTiles, j = min(8 * tile + g, nodes - 1);
  const Input* const other = static_cast<const Input*>(in.nodes) + graph * shape.node_graph_stride +
                             j * shape.node.row_stride;
  Quad features[(kBlocks + kEvery - 1) / kEvery], pairs[(kPairBlocks + kEvery - 1) / kEvery];
  UNROLL for (int b = 0; b < kBlocks; b += kEvery) {
    features[b / kEvery] =
        load_quad<kPacked>(other, 16 * (b + phase) + 4 * t, dim, shape.node.column_stride);
  }
  UNROLL for (int b = 0; b < kPairBlocks; b += kEvery) pairs[b / kEvery] = node.pair(j, b + phase);
  const Mask* const mask = mask_row<Mask>(in, shape, graph, i);
  Mask entry = {};
  if (mask && lane < nodes) entry = mask[lane * shape.mask_strides[2]];
  float own[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    own[r] = shape.b1.load(in.b1, 0, unit + g + 8 * r, t == 0 && unit + g + 8 * r < hidden);
  }
  __syncwarp();  // Keeps the compiler from putting off the loads.
  UNROLL for (int b = 0; b < kBlocks; b += kEvery) {
    if (b + phase >= kBlocks) continue;
    shared.inputs[b + phase][tile].store(features[b / kEvery]);
    if (8 * tile + g == i) shared.self[4 * (b + phase) + t] = features[b / kEvery];
  }
  UNROLL for (int b = 0; b < kPairBlocks; b += kEvery) {
    if (b + phase < kPairBlocks) shared.inputs[kBlocks + b + phase][tile].store(pairs[b / kEvery]);
  }
  __syncthreads();
  of_self.dot(own, shared.self);

  // In the second layer a warp has a block of the dimensions, and half of the hidden units.
  const int block = warp % kMostBlocks, half = warp / kMostBlocks, first = half * 16 * kHalfBlocks;
  const Weight* const w2 = static_cast<const Weight*>(in.w2) + first * shape.w2.column_stride;
  Rows<kHalfBlocks> of_hidden;
  of_hidden.template load<kPacked, 2>(w2, shape.w2, 16 * block, dim, hidden - first);
  const int d = 16 * block + g + 8 * t;
  const bool concludes = half == 0 && t < 2 && d < dim;
  const float bias = shape.b2.load(in.b2, 0, d, concludes);
  if (concludes) {
    ptx::prefetch(static_cast<const char*>(in.norm_weight) + shape.norm_weight.offset(0, d));
    ptx::prefetch(static_cast<const char*>(in.norm_bias) + shape.norm_bias.offset(0, d));
  }
  __syncwarp();  // The same for these.

  if (warp < 2 * kHalfBlocks) {
    float sums[kTiles][4] = {};
    of_other.multiply(sums, shared.inputs);
    of_pair.multiply(sums, shared.inputs + kBlocks);
    // A lane has two units of two edges, and the next product wants four units of one.
    UNROLL for (int at = 0; at < 4 * kTiles; ++at) {
      const int column = 2 * t + at % 2, row = g + at % 4 / 2 * 8;
      const float sum = sums[at / 4][at % 4] + own[at % 4 / 2];
      shared.handed_over[warp][at / 4][4 * column + row / 4].at[row % 4] =
          unit + row < hidden ? Hidden<T>::silu(Hidden<T>::kScale * sum) : 0.0f;
    }
    __syncwarp();
    UNROLL for (int k = 0; k < kTiles; ++k) {
      shared.activations[warp][k].store(shared.handed_over[warp][k][lane]);
    }
  }
  __syncthreads();

  float messages[kTiles][4] = {};
  if (block < kBlocks) of_hidden.multiply(messages, shared.activations + half * kHalfBlocks);
  UNROLL for (int k = 0; k < kTiles; ++k) {
    const float (&four)[4] = messages[k];
    if (half) shared.handed_over[block][k][lane] = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();

  if (half == 0) {
    const u32 live = __ballot_sync(kAllLanes, lane < nodes && (!mask || to_float(entry) >= 0.5f));
    Best<kWinners> best[2];
    UNROLL for (int k = 0; k < kTiles; ++k) {
      const Quad rest = shared.handed_over[block][k][lane];
      UNROLL for (int at = 0; at < 4; ++at) {
        const int edge = 8 * k + 2 * t + at % 2;
        if (live >> edge & 1) best[at / 2].meet(messages[k][at] + rest.at[at], edge);
      }
    }
    UNROLL for (auto& row : best) row = warp_reduce(row, Best<kWinners>{}, 1, 4);
    if (concludes)
      leave(tensors, shape, blockIdx.x, d, t ? best[1] : best[0], bias, live, shared.pooled);
  }
  __syncthreads();
  if (warp * kWarp < dim)
    normalize<1>(tensors, shape, shared.pooled, graph, i, threadIdx.x, blockDim.x);
}
