// The small jobs of the backward pass, before and after cuBLAS's products for the nodes.
#include "edges.cuh"
#include "rows.cuh"

struct Tensors {
  Inputs in;
  const float* grad_projected;  // (N, 2 · padded H)
  void* narrowed;               // the same for cuBLAS, or null if that takes float32
  float* hidden_sums;           // of its columns, in stripes
  const float* out_sums;        // likewise of the upstream gradient
  const float *of_node_weight, *of_pair_weights, *of_out_weight;  // as their operands lie
  void *grad_w1, *grad_b1, *grad_w2, *grad_b2;                    // each may be null
};

// Without the copy, only the targets' half is read, which gives the gradient of b1.
__device__ inline int summed_columns(const Tensors& tensors, const Shape& shape) {
  return shape.width() * (tensors.narrowed ? 2 : 1);
}

template <class Node>
__global__ void __launch_bounds__(kRowThreads)
    narrow_nodes(const Tensors tensors, const Shape shape) {
  const auto element = [&](i64 node, int column) {
    return __ldg(tensors.grad_projected + node * (2 * shape.width()) + column);
  };
  fill(static_cast<Node*>(tensors.narrowed), tensors.in.nodes, summed_columns(tensors, shape),
       element, tensors.hidden_sums);
}

__global__ void __launch_bounds__(kRowThreads)
    finish_weights(const Tensors tensors, const Shape shape) {
  const i64 dim = shape.dim, hidden = shape.hidden, width = shape.width();
  const i64 inputs = 2 * dim + shape.pair_dim;
  // In the dtype of `like`.
  const auto into = [](void* data, const Operand& like) {
    return [data, flat = Operand{like.type, 0, 1}](i64 i, float x) { flat.store(data, 0, i, x); };
  };
  for_each_index(tensors.grad_w1 ? hidden * inputs : 0, [&](i64 i) {
    const i64 h = i / inputs, column = i - h * inputs;
    const float* const own = tensors.of_node_weight + h * dim + column;
    float sum;
    if (column < dim) {
      sum = *own;
    } else if (column < 2 * dim) {
      sum = own[(width - 1) * dim] - (shape.differences ? own[-dim] : 0.0f);
    } else {
      sum = tensors.of_pair_weights[(column - 2 * dim) * width + h];
    }
    into(tensors.grad_w1, shape.w1)(i, sum);
  });
  for_each_index(tensors.grad_w2 ? shape.out_dim * hidden : 0, [&](i64 i) {
    into(tensors.grad_w2, shape.w2)(i, tensors.of_out_weight[i + i / hidden * (width - hidden)]);
  });
  add_stripes(tensors.hidden_sums, tensors.in.nodes, summed_columns(tensors, shape),
              tensors.grad_b1 ? hidden : 0, into(tensors.grad_b1, shape.b1));
  add_stripes(tensors.out_sums, tensors.in.nodes, shape.out_width(),
              tensors.grad_b2 ? shape.out_dim : 0, into(tensors.grad_b2, shape.b2));
}
