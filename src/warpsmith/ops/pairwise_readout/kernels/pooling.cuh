// What the readout's forward kernels do around the messages: the maximum, and then the LayerNorm.
#pragma once

#include "../../device/best.cuh"
#include "edge_queue.cuh"
#include "readout.cuh"

struct Tensors {
  Inputs in;
  void* out;
  float* pooled;  // null unless the backward pass needs it
  int* winners;   // likewise
};

constexpr int kRowFloats = 512;  // a pooled row up to this size stays in shared memory

struct WarpScratch {
  int ring[kQueueEdges];
  float row[kRowFloats];
};

// Leaves a node's maximum in dimension d in `row`, and what the backward pass needs in memory.
template <bool kWinners>
__device__ void leave(const Tensors& tensors, const Shape& shape, i64 node, int d,
                      Best<kWinners> best, float bias, bool any_edge, float* row) {
  const float pooled = row[d] = any_edge ? best.value + bias : 0.0f;
  if constexpr (kWinners) {
    tensors.pooled[node * int(shape.dim) + d] = pooled;
    tensors.winners[node * int(shape.dim) + d] = any_edge ? best.edge : -1;
  }
}

// The running maxima of 16 · kBlocks dimensions, over the edges that a lane sees.
template <int kBlocks, bool kWinners>
struct Maxima {
  Best<kWinners> best[4 * kBlocks];

  template <int kRows, class Queue>
  __device__ void meet(const float (&messages)[kRows][kBlocks][2][4], const Queue& queue) {
    UNROLL for (int r = 0; r < 2 * kRows; ++r) {
      const int j = queue.edge(r);
      UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
        best[i].meet(messages[r / 2][i / 4][i / 2 % 2][r % 2 * 2 + i % 2], j);
      }
    }
  }

  // Takes the maxima over a node's kLanes lanes, and leaves them in `row` from `first_d` on.
  // They still lack b2, unless they are to be rounded to a narrower type.
  template <int kLanes = kWarp, class RoundedTo = float>
  __device__ void finish(const Tensors& tensors, const Shape& shape, i64 node, int first_d,
                         bool any_edge, float* row) {
    using Rows = Fold<4 * kBlocks, 4, kLanes>;
    const int lane = threadIdx.x % kWarp, dim = shape.dim;
    int d[Rows::kKept];
    float bias[Rows::kKept];
    UNROLL for (int k = 0; k < Rows::kKept; ++k) {
      const int at = Rows::first(lane) + k;
      d[k] = first_d + at / 2 * 8 + lane % 4 * 2 + at % 2;
      bias[k] = shape.b2.load(tensors.in.b2, 0, min(d[k], dim - 1), kSame<RoundedTo, float>);
    }
    Rows::reduce(best, lane, Best<kWinners>{});
    UNROLL for (int k = 0; k < Rows::kKept; ++k) {
      if (!Rows::leads(lane) || d[k] >= dim) continue;
      best[k].value = to_float(from_float<RoundedTo>(best[k].value));
      leave(tensors, shape, node, d[k], best[k], bias[k], any_edge, row);
    }
  }
};

// Room for one pooled row. `owner` counts the warps or blocks of the grid.
__device__ inline float* pooled_row(const Inputs& in, const Shape& shape, WarpScratch& scratch,
                                    i64 owner) {
  if (shape.dim <= kRowFloats) return scratch.row;
  return reinterpret_cast<float*>(in.workspace + shape.scratch_at) + owner * shape.dim;
}

// out = node + layer_norm(row). Each warp finds the moments for itself; then a lane writes the
// dimensions `first`, `first + step` and so on, kBatch of them for one wait on memory.
template <int kBatch>
__device__ void normalize(const Tensors& tensors, const Shape& shape, const float* row, i64 graph,
                          i64 i, int first, int step) {
  const int lane = threadIdx.x % kWarp, dim = shape.dim;
  const int node_bytes = shape.node.type == Operand::kFloat ? 4 : 2;
  const char* const nodes =
      static_cast<const char*>(tensors.in.nodes) + graph * shape.node_graph_stride * node_bytes;
  float mean, inverse_std;
  bool has_moments = false;
  NO_UNROLL do {
    float node[kBatch], weight[kBatch], bias[kBatch];
    UNROLL for (int k = 0; k < kBatch; ++k) {
      const u32 d = min(first + k * step, dim - 1);
      node[k] = shape.node.load(nodes, i, d);
      weight[k] = shape.norm_weight.load(tensors.in.norm_weight, 0, d);
      bias[k] = shape.norm_bias.load(tensors.in.norm_bias, 0, d);
    }
    if (!has_moments) {  // They are found while the first loads are under way.
      float sum = 0.0f, squares = 0.0f;
      NO_UNROLL for (int d = lane; d < dim; d += kWarp) sum += row[d];
      mean = warp_reduce(sum) / dim;
      NO_UNROLL for (int d = lane; d < dim; d += kWarp) {
        squares += (row[d] - mean) * (row[d] - mean);
      }
      inverse_std = rsqrtf(fmaf(warp_reduce(squares), ptx::reciprocal(dim), shape.eps));
      has_moments = true;
    }
    UNROLL for (int k = 0; k < kBatch; ++k) {
      const u32 d = first + k * step;
      if (d >= dim) continue;
      const float out = node[k] + fmaf((row[d] - mean) * inverse_std, weight[k], bias[k]);
      shape.out.store(tensors.out, graph * shape.nodes + i, d, out);
    }
  }
  while ((first += kBatch * step) < dim);
}

// Without a mask its strides are 0, so this stays null.
template <class Mask>
__device__ const Mask* mask_row(const Inputs& in, const Shape& shape, i64 graph, i64 i) {
  return static_cast<const Mask*>(in.edge_mask) + graph * shape.mask_strides[0] +
         i * shape.mask_strides[1];
}

// Starts the row `ahead` of row i on its way from memory.
template <class Mask>
__device__ void prefetch_mask(const Mask* row, const Shape& shape, i64 i, int ahead) {
  if (const int j = threadIdx.x % kWarp * 32; row && j < shape.nodes && i + ahead < shape.nodes) {
    ptx::prefetch(row + ahead * shape.mask_strides[1] + j * shape.mask_strides[2]);
  }
}
