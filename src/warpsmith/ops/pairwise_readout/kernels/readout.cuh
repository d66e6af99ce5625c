// What the readout's kernels share.
//
// Split by input, the hidden layer is own[i] + other[j] + pair[i, j] · Wp. project.cu computes
// `own` and `other` once for each node and lays out the weights. After it, a pooling kernel or
// backward.cu does the work of the edges. pool_unprojected.cu does without it.
#pragma once

#include "../../device/mma.cuh"

struct Inputs {
  char* workspace;
  const void *nodes, *pair_feats, *edge_mask, *w1, *b1, *w2, *b2, *norm_weight, *norm_bias;
};

struct Shape {
  i64 graphs, nodes, dim, pair_dim, hidden;  // B, N, D, P, H
  i64 hidden_blocks, pair_blocks;            // of 16, after padding
  i64 chunks, chunk_blocks;                  // D goes in chunks of so many blocks of 16
  i64 own_at, other_at, scratch_at;          // bytes into the workspace, after the weights
  i64 node_graph_stride;
  Operand node, w1, b1, w2, b2, norm_weight, norm_bias, out;
  i64 pair_strides[4], mask_strides[3];
  float eps;
};

// A lane loads 16 bytes of other[j] at a time: its four hidden units of kBlocks blocks.
template <class T>
struct Hidden {
  static constexpr int kBlocks = Vec<T>::kSize / 4;

  // The first of the four units that lane 4g + t has of a block.
  __device__ static int unit(int block, int t) {
    return block / kBlocks * kBlocks * 16 + t * 4 * kBlocks + block % kBlocks * 4;
  }

  // The unit in column g of a block's half. A product's result is then the next one's A operand.
  __device__ static int column(int block, int half, int g) {
    return unit(block, g / 2) + 2 * half + g % 2;
  }

  // In 16 bits, silu(h) = h/2 + h/2 · tanh(h/2) takes one special function and not two. The
  // halving is folded into the first layer.
  static constexpr float kScale = kSame<T, float> ? 1.0f : 0.5f;

  __device__ static float silu(float scaled) {
    if constexpr (kSame<T, float>) return scaled * sigmoid(scaled);
    return fmaf(scaled, ptx::tanh(scaled), scaled);
  }

  __device__ static float sigmoid(float scaled) {
    if constexpr (kSame<T, float>) return ptx::reciprocal(1.0f + fast_exp(-scaled));
    return fmaf(0.5f, ptx::tanh(scaled), 0.5f);
  }
};

// Node i of a graph, and where the data of its edges lies. Four pair features load at once if
// kPacked. `other` has the compute type going forward. Going backward it is float32: where h is
// large, 16 bits would blur the step in silu' around 0.
template <class Other, class Pair, bool kPacked>
struct Node {
  const Shape& shape;
  i64 graph, i;
  const float* own;
  const Other* others;
  const Pair* pairs;

  __device__ Node(const Inputs& in, const Shape& shape, i64 graph, i64 i)
      : shape(shape), graph(graph), i(i) {
    own = reinterpret_cast<const float*>(in.workspace + shape.own_at) + index() * width();
    others =
        reinterpret_cast<const Other*>(in.workspace + shape.other_at) + (index() - i) * width();
    pairs = static_cast<const Pair*>(in.pair_feats) + graph * shape.pair_strides[0] +
            i * shape.pair_strides[1];
  }

  __device__ i64 index() const { return graph * shape.nodes + i; }
  __device__ int width() const { return int(shape.hidden_blocks) * 16; }
  __device__ const Other* other(int j) const { return others + i64(j) * width(); }

  // The lane's four features of a block; zeros if j is negative.
  __device__ Quad pair(int j, int block) const {
    return load_quad<kPacked>(pairs + j * shape.pair_strides[2], block * 16 + threadIdx.x % 4 * 4,
                              j < 0 ? 0 : shape.pair_dim, shape.pair_strides[3]);
  }

  // The same as an operand, for an edge that exists.
  template <class T, bool kReadOnce>
  __device__ typename Mma<T>::B pair_operand(u32 j, int block) const {
    return load_operand<T, kPacked, kReadOnce>(pairs + j * shape.pair_strides[2],
                                               block * 16 + threadIdx.x % 4 * 4, shape.pair_dim,
                                               shape.pair_strides[3]);
  }

  __device__ void prefetch_pair(int j) const {
    if (j >= 0 && shape.pair_dim) ptx::prefetch(pairs + j * shape.pair_strides[2]);
  }
};

// The weight blocks: Wp as [hidden block][pair block], then w2 as [chunk][hidden block][block].
__device__ inline int pair_weight_blocks(const Shape& shape) {
  return shape.hidden_blocks * shape.pair_blocks;
}

__device__ inline int all_weight_blocks(const Shape& shape) {
  return pair_weight_blocks(shape) + shape.chunks * shape.hidden_blocks * shape.chunk_blocks;
}
