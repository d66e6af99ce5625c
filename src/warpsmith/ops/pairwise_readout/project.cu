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
        if (h < shape.hidden && p + i < shape.pair_dim) {
          quad.at[i] = Hidden<T>::kScale * shape.w1.load(tensors.w1, h, 2 * shape.dim + p + i);
        }
      }
    } else {
      const int chunk = of_w2 / chunk_blocks / hidden_blocks;
      const int h = Hidden<T>::unit(of_w2 / chunk_blocks % hidden_blocks, t);
      const int d = (chunk * chunk_blocks + of_w2 % chunk_blocks) * 16 + 8 * half + g;
      UNROLL for (int i = 0; i < 4; ++i) {
        if (d < shape.dim && h + i < shape.hidden) quad.at[i] = shape.w2.load(tensors.w2, d, h + i);
      }
    }
    block.half[half] = Mma<T>::column(quad);
  }
  block.store(reinterpret_cast<uint4*>(tensors.workspace) + threadIdx.x % kWarp, index);
}

// A warp takes 16 hidden units: of `own` or `other` for 16 nodes if kRows is 1, and of both for 32
// nodes if it is 2.
template <class T, class Other, class Input, class Weight, int kRows, bool kPacked>
__global__ void __launch_bounds__(128) project(const Inputs tensors, const Shape shape) {
  const i64 warp = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  if (warp < all_weight_blocks(shape)) return lay_out_weights<T>(tensors, shape, warp);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const i64 all_nodes = shape.graphs * shape.nodes, tile = warp - all_weight_blocks(shape);
  constexpr int kSides = kRows;
  const int first_side = kSides == 2 ? 0 : tile % 2;
  const i64 first_node = tile * kSides / 2 / shape.hidden_blocks * 16 * kRows + g;
  const int first_unit = tile * kSides / 2 % shape.hidden_blocks * 16;
  if (first_node - g >= all_nodes) return;

  const Input* rows[2 * kRows];
  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    const i64 node = min(first_node + 8 * r, all_nodes - 1), graph = node / shape.nodes;
    rows[r] = static_cast<const Input*>(tensors.nodes) + graph * shape.node_graph_stride +
              (node - graph * shape.nodes) * shape.node.row_stride;
  }

  const int unit = first_unit + 4 * t;
  Quad bias;
  UNROLL for (int i = 0; i < 4; ++i) {
    if (unit + i < shape.hidden) bias.at[i] = shape.b1.load(tensors.b1, 0, unit + i);
  }

  float sums[kRows][kSides][2][4] = {};  // [rows][own or other][half]
  // Three steps at a time, whose loads then overlap. Those past the last dimension give zeros.
  NO_UNROLL for (int first_d = 0; first_d < shape.dim; first_d += 3 * 16) {
    UNROLL for (int step = 0; step < 3; ++step) {
      const int d = first_d + 16 * step + 4 * t;
      typename Mma<T>::A a[kRows];
      UNROLL for (int m = 0; m < kRows; ++m) {
        const auto load = [&](int r) {
          return load_quad<kPacked>(rows[r], d, shape.dim, shape.node.column_stride);
        };
        a[m] = Mma<T>::rows(load(2 * m), load(2 * m + 1));
      }
      UNROLL for (int part = 0; part < 2 * kSides; ++part) {
        const int side = part / 2, half = part % 2, h = first_unit + g / 2 * 4 + 2 * half + g % 2;
        const Weight* const weights = static_cast<const Weight*>(tensors.w1) +
                                      h * shape.w1.row_stride +
                                      (first_side + side) * shape.dim * shape.w1.column_stride;
        const auto b = Mma<T>::column(load_quad<kPacked>(
            weights, d, h < shape.hidden ? shape.dim : 0, shape.w1.column_stride));
        UNROLL for (int m = 0; m < kRows; ++m) Mma<T>::multiply(sums[m][side][half], a[m], b);
      }
    }
  }

  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    const i64 node = first_node + 8 * r, at = node * shape.hidden_blocks * 16 + unit;
    if (node >= all_nodes) continue;
    const auto sum = [&](int side, int i) { return sums[r / 2][side][i / 2][r % 2 * 2 + i % 2]; };
    if (first_side == 0) {
      Pack<float>::of([&](int i) {
        return Hidden<T>::kScale * (sum(0, i) + bias.at[i]);
      }).store(reinterpret_cast<float*>(tensors.workspace + shape.own_at) + at);
    }
    if (first_side + kSides == 2) {
      Pack<Other, 4>::of([&](int i) {
        return Hidden<T>::kScale * sum(kSides - 1, i);
      }).store(reinterpret_cast<Other*>(tensors.workspace + shape.other_at) + at);
    }
  }
}
