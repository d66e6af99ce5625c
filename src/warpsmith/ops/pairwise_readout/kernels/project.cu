// The readout's work for each node: own = w1[:, :D] · node + b1 and other = w1[:, D:2D] · node.
// The grid's first warps lay out Wp and w2 for the tensor cores, so a weight that changed in place
// takes effect on every call.
#include "readout.cuh"

template <class T>
__device__ void lay_out_weights(const Inputs& tensors, const Shape& shape, int index) {
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const bool first_layer = index < pair_weight_blocks(shape);
  const int of_w2 = index - pair_weight_blocks(shape);
  const int pair_blocks = shape.pair_blocks, chunk_blocks = shape.chunk_blocks;
  const int hidden_blocks = shape.hidden_blocks;
  WeightBlock<T> block;
  UNROLL for (int half = 0; half < 2; ++half) {
    Quad quad;
    if (first_layer) {
      const int h = Hidden<T>::column(index / pair_blocks, half, g);
      const int p = index % pair_blocks * 16 + 4 * t;
      UNROLL for (int i = 0; i < 4; ++i) {
        const bool inside = h < shape.hidden && p + i < shape.pair_dim;
        quad.at[i] =
            Hidden<T>::kScale * shape.w1.load(tensors.w1, h, 2 * shape.dim + p + i, inside);
      }
    } else {
      const int chunk = of_w2 / chunk_blocks / hidden_blocks;
      const int h = Hidden<T>::unit(of_w2 / chunk_blocks % hidden_blocks, t);
      const int d = (chunk * chunk_blocks + of_w2 % chunk_blocks) * 16 + 8 * half + g;
      UNROLL for (int i = 0; i < 4; ++i) {
        quad.at[i] = shape.w2.load(tensors.w2, d, h + i, d < shape.dim && h + i < shape.hidden);
      }
    }
    block.half[half] = Mma<T>::column(quad);
  }
  block.store(reinterpret_cast<uint4*>(tensors.workspace) + threadIdx.x % kWarp, index);
}

constexpr int kProjectWarps = 8;
constexpr int kTileNodes = 64, kTileUnits = 32;

// A block takes kTileUnits of both `own` and `other` for kTileNodes. It stages a slice of their
// rows at a time, so that its loads coalesce whatever their alignment.
template <class T, class Other, class Input, class Weight, bool kPacked>
__global__ void __launch_bounds__(kProjectWarps* kWarp, kPacked ? 3 : 2)
    project(const Inputs tensors, const Shape shape) {
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const u32 weight_blocks = all_weight_blocks(shape);
  const u32 first_tile = (weight_blocks + kProjectWarps - 1) / kProjectWarps;
  if (blockIdx.x < first_tile) {
    const u32 index = blockIdx.x * kProjectWarps + warp;
    if (index < weight_blocks) lay_out_weights<T>(tensors, shape, index);
    return;
  }
  const int dim = shape.dim, hidden = shape.hidden, width = shape.hidden_blocks * 16;
  const u32 nodes = shape.nodes, all_nodes = shape.graphs * nodes;
  const u32 tile = blockIdx.x - first_tile, across = (width + kTileUnits - 1) / kTileUnits;
  const u32 first_node = tile / across * kTileNodes;
  const int first_unit = tile % across * kTileUnits;

  // Four terms, converted already where that makes them no larger.
  using Terms = Either<kSame<T, float>, Quad, typename Mma<T>::B>;
  constexpr int kRows = kTileNodes + 2 * kTileUnits, kSlice = 256 / sizeof(Terms);
  __shared__ Terms slice[kRows][kSlice + 4];  // The padding keeps a warp's rows in different banks.
  __shared__ i64 starts[kRows];               // Negative for a row past the end.
  if (const u32 node = first_node + threadIdx.x; threadIdx.x < kTileNodes) {
    const i64 start = node / nodes * shape.node_graph_stride + node % nodes * shape.node.row_stride;
    starts[threadIdx.x] = node < all_nodes ? start : -1;
  } else if (const int row = threadIdx.x - kTileNodes; row < 2 * kTileUnits) {
    // In this order a lane's results are four neighbours.
    const int h = first_unit + Hidden<float>::column(row / 16 % 2, row / 8 % 2, row % 8);
    const i64 start = h * shape.w1.row_stride + row / kTileUnits * dim * shape.w1.column_stride;
    starts[threadIdx.x] = h < hidden ? start : -1;
  }

  // A warp has 16 nodes, and `own` or `other`.
  const int side = warp % 2, node_row = warp / 2 * 16 + g;
  const int unit_row = kTileNodes + side * kTileUnits + g;
  float sums[kTileUnits / 8][4];
  UNROLL for (int at = 0; at < kTileUnits / 4; ++at) {
    const int h = first_unit + at / 4 * 16 + 4 * t + at % 4;
    sums[at / 2][at % 2] = sums[at / 2][at % 2 + 2] =
        shape.b1.load(tensors.b1, 0, h, side == 0 && h < hidden);
  }

  NO_UNROLL for (int first_d = 0; first_d < dim; first_d += 4 * kSlice) {
    constexpr int kRowsAtOnce = kProjectWarps * kWarp / kSlice;
    const int column = threadIdx.x % kSlice, first_row = threadIdx.x / kSlice;
    const auto load = [&](const auto* data, int row, i64 stride) {
      const int d = first_d + 4 * column, size = starts[row] < 0 ? 0 : dim;
      if constexpr (kSame<T, float>) {
        return load_quad<kPacked>(data + starts[row], d, size, stride);
      } else {
        return load_operand<T, kPacked>(data + starts[row], d, size, stride);
      }
    };
    __syncthreads();
    Terms loaded[kRows / kRowsAtOnce];
    UNROLL for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      loaded[i] =
          i * kRowsAtOnce < kTileNodes
              ? load(static_cast<const Input*>(tensors.nodes), row, shape.node.column_stride)
              : load(static_cast<const Weight*>(tensors.w1), row, shape.w1.column_stride);
    }
    UNROLL for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      slice[first_row + i * kRowsAtOnce][column] = loaded[i];
    }
    __syncthreads();

    const int end = min(kSlice, (dim - first_d + 15) / 16 * 4);
    _Pragma("unroll 2") for (int at = 0; at < end; at += 4) {
      const auto a = Mma<T>::rows(slice[node_row][at + t], slice[node_row + 8][at + t]);
      UNROLL for (int part = 0; part < kTileUnits / 8; ++part) {
        const Terms& terms = slice[unit_row + 8 * part][at + t];
        if constexpr (kSame<T, float>) {
          Mma<T>::multiply(sums[part], a, Mma<T>::column(terms));
        } else {
          Mma<T>::multiply(sums[part], a, terms);
        }
      }
    }
  }

  UNROLL for (int at = 0; at < kTileUnits / 8; ++at) {
    const int block = at / 2, r = at % 2, unit = first_unit + 16 * block + 4 * t;
    const i64 node = first_node + node_row + 8 * r;
    if (node >= all_nodes || unit >= width) continue;
    const auto sum = [&](int i) {
      return Hidden<T>::kScale * sums[2 * block + i / 2][2 * r + i % 2];
    };
    if (side == 0) {
      Vec<float>::of(sum).store(reinterpret_cast<float*>(tensors.workspace + shape.own_at) +
                                node * width + unit);
    } else {
      Vec<Other, 4>::of(sum).store(reinterpret_cast<Other*>(tensors.workspace + shape.other_at) +
                                   node * width + unit);
    }
  }
}
