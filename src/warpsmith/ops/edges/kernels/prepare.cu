// All that a pass needs before its first product, in one launch: as PyTorch operators, these small
// jobs would cost the host more than the whole pass costs the GPU. It runs on every call, so a
// weight that changed in place takes effect at once.
#include "rows.cuh"
#include "tiles.cuh"

struct Tensors {
  Inputs in;
  uint4* zeroed;
  i64 zeroed_size;
  // cuBLAS's operands. All but the first may be null.
  void* node_weight;  // (2 · padded H, D): w1's columns for the target, above those for the source
  void* node_rows;    // (N, D)
  void* out_weight;   // (padded D_out, padded H)
  void* out_bias;     // (D_out)
  // The backward pass alone has these.
  const void* grad;
  const int* winners;    // for a maximum
  const float* degrees;  // otherwise
  i64 averages;
  void* upstream;      // (N, padded D_out): the gradient of each node's largest or mean message
  float* column_sums;  // of that, in stripes
};

// Block `index` of a matrix with `depth` blocks of terms. element(column, term) is zero outside it.
template <class T, class Element>
__device__ void lay_out(uint4* blocks, int index, int depth, Element element) {
  const int g = lane_group();
  WeightBlock<T> block;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int column = index / depth * 16 + g / 2 * 4 + 2 * half + g % 2;
    Quad quad;
    UNROLL for (int i = 0; i < 4; ++i) {
      quad.at[i] = element(column, index % depth * 16 + lane_column() + i);
    }
    block.half[half] = Mma<T>::column(quad);
  }
  block.store(blocks, index);
}

// Node is the type of the nodes' products. kFusesOut says whether a kernel multiplies by w2.
template <class T, class Node, bool kBackward, bool kFusesOut>
__global__ void __launch_bounds__(kRowThreads) prepare(const Tensors tensors, const Shape shape) {
  const Inputs& in = tensors.in;
  const int dim = shape.dim, width = shape.width();
  const auto first = [&](int h, int column, bool inside) {
    return shape.w1.load(in.w1, h, column, inside && h < shape.hidden);
  };
  const auto pair = [&](int h, int p) { return first(h, 2 * dim + p, p < shape.pair_dim); };
  const auto out = [&](int d, int h) {
    return shape.w2.load(in.w2, d, h, d < shape.out_dim && h < shape.hidden);
  };
  const auto transposed = [](auto element) {
    return [=](int column, int term) { return element(term, column); };
  };

  const Weights<T> weights(in, shape);
  // From the grid's end, since the other jobs start at its front.
  const int pair_blocks = shape.hidden_blocks * shape.pair_blocks;
  const int out_blocks = kFusesOut * shape.hidden_blocks * shape.out_blocks;
  const int warps = gridDim.x * kRowThreads / kWarp;
  NO_UNROLL for (int index = warps - 1 - (blockIdx.x * kRowThreads + threadIdx.x) / kWarp;
                 index < max(pair_blocks, out_blocks); index += warps) {
    if (index < pair_blocks) lay_out<T>(weights.pair, index, shape.pair_blocks, pair);
    if (index < pair_blocks && kBackward) {
      lay_out<T>(weights.pair_transposed, index, shape.hidden_blocks, transposed(pair));
    }
    if (index < out_blocks && kBackward)
      lay_out<T>(weights.out, index, shape.out_blocks, transposed(out));
    if (index < out_blocks && !kBackward) lay_out<T>(weights.out, index, shape.hidden_blocks, out);
  }

  for_each_index(tensors.zeroed_size, [&](i64 i) { tensors.zeroed[i] = {}; });
  fill(weights.bias, 1, width,
       [&](int, int h) { return shape.b1.load(in.b1, 0, h, in.b1 && h < shape.hidden); });
  fill(static_cast<T*>(tensors.out_bias), 1, shape.out_dim,
       [&](int, int d) { return shape.b2.load(in.b2, 0, d); });
  fill(static_cast<T*>(tensors.out_weight), shape.out_width(), width, out);
  fill(static_cast<Node*>(tensors.node_weight), 2 * width, dim, [&](int row, int d) {
    const bool of_source = row >= width;
    const int h = row - of_source * width;
    return first(h, of_source * dim + d, true) - first(h, dim + d, shape.differences && !of_source);
  });
  fill(static_cast<Node*>(tensors.node_rows), in.nodes, dim, [&](int node, int d) {
    const float x = shape.node.load(in.node_feats, node, d);
    // A node on no edge may be NaN padding, which must not reach the gradient of w1. On an edge,
    // it has shown in the output.
    return kBackward && !(fabsf(x) < kInfinity) ? 0.0f : x;
  });
  if constexpr (kBackward) {
    const auto upstream = [&](int node, int d) {
      const float degree = tensors.winners
                               ? __ldg(tensors.winners + i64(node) * shape.out_width()) >= 0
                               : __ldg(tensors.degrees + node);
      const float grad = shape.grad.load(tensors.grad, node, d, d < shape.out_dim);
      return degree == 0.0f ? 0.0f : tensors.averages ? grad : degree * grad;
    };
    fill(static_cast<T*>(tensors.upstream), in.nodes, shape.out_width(), upstream,
         tensors.column_sums);
  }
}
