// The readout's work for each edge: tiles of a node's live edges become messages, which last only
// until they have met the running maximum.
//
//   pool           a warp for each node
//   pool_in_teams  a block for each node, where nodes are too few to fill the card
#include "edge_queue.cuh"
#include "messages.cuh"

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

// The running maximum of one message element.
template <bool kWinners>
struct Best {
  float value = -kInfinity;

  __device__ void meet(float message, int) { value = ptx::max_or_nan(value, message); }
  __device__ Best operator()(Best a, Best b) const { return {ptx::max_or_nan(a.value, b.value)}; }
};

template <>
struct Best<true> {
  float value = -kInfinity;
  int edge = -1;

  // A lane meets edges in rising order, so the lower of a tie stays.
  __device__ void meet(float message, int j) {
    if (!(message <= value)) edge = j;
    value = ptx::max_or_nan(value, message);
  }

  __device__ Best operator()(Best a, Best b) const {
    const bool second = b.value > a.value || (!(b.value < a.value) && u32(b.edge) < u32(a.edge));
    return {ptx::max_or_nan(a.value, b.value), second ? b.edge : a.edge};
  }
};

// The running maxima of 16 · kBlocks dimensions, over the edges that a lane sees.
template <int kBlocks, bool kWinners>
struct Maxima {
  Best<kWinners> best[4 * kBlocks];

  template <int kRows, class Queue>
  __device__ void meet(const float (&messages)[kRows][kBlocks][2][4], const Queue& queue) {
    UNROLL for (int r = 0; r < 2 * kRows; ++r) {
      const int j = queue.edge(8 * r + threadIdx.x % kWarp / 4);
      UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
        best[i].meet(messages[r / 2][i / 4][i / 2 % 2][r % 2 * 2 + i % 2], j);
      }
    }
  }

  // Takes the maxima over the lanes, and leaves them in `row` from `first_d` on.
  __device__ void finish(const Tensors& tensors, const Shape& shape, i64 node, int first_d,
                         bool any_edge, float* row) {
    using Rows = Fold<4 * kBlocks, 4, kWarp>;
    const int lane = threadIdx.x % kWarp, dim = shape.dim;
    int d[Rows::kKept];
    float bias[Rows::kKept];
    UNROLL for (int k = 0; k < Rows::kKept; ++k) {
      const int at = Rows::first(lane) + k;
      d[k] = first_d + at / 2 * 8 + lane % 4 * 2 + at % 2;
      bias[k] = shape.b2.load(tensors.in.b2, 0, min(d[k], dim - 1));
    }
    Rows::reduce(best, lane, Best<kWinners>{});
    UNROLL for (int k = 0; k < Rows::kKept; ++k) {
      if (!Rows::leads(lane) || d[k] >= dim) continue;
      const float pooled = any_edge ? best[k].value + bias[k] : 0.0f;
      row[d[k]] = pooled;
      if constexpr (kWinners) {
        tensors.pooled[node * dim + d[k]] = pooled;
        tensors.winners[node * dim + d[k]] = best[k].edge;
      }
    }
  }
};

// Room for one pooled row. `owner` counts the warps or teams of the grid.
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
  float sum = 0.0f, squares = 0.0f;
  NO_UNROLL for (int d = lane; d < dim; d += kWarp) sum += row[d];
  const float mean = warp_reduce(sum) / dim;
  NO_UNROLL for (int d = lane; d < dim; d += kWarp) squares += (row[d] - mean) * (row[d] - mean);
  const float inverse_std = rsqrtf(warp_reduce(squares) / dim + shape.eps);
  const int node_bytes = shape.node.type == Operand::kFloat ? 4 : 2;
  const char* const nodes =
      static_cast<const char*>(tensors.in.nodes) + graph * shape.node_graph_stride * node_bytes;
  NO_UNROLL for (; first < dim; first += kBatch * step) {
    float out[kBatch];
    UNROLL for (int k = 0; k < kBatch; ++k) {
      const int d = min(first + k * step, dim - 1);
      out[k] =
          shape.node.load(nodes, i, d) + fmaf((row[d] - mean) * inverse_std,
                                              shape.norm_weight.load(tensors.in.norm_weight, 0, d),
                                              shape.norm_bias.load(tensors.in.norm_bias, 0, d));
    }
    UNROLL for (int k = 0; k < kBatch; ++k) {
      const int d = first + k * step;
      if (d < dim) shape.out.store(tensors.out, graph * shape.nodes + i, d, out[k]);
    }
  }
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

template <class T, int kPairBlocks, int kRows, int kBlocks, bool kWinners, class Node, class Queue>
__device__ void pool_tile(const Node& node, const Queue& queue, const uint4* weights, int chunk,
                          Maxima<kBlocks, kWinners>& maxima) {
  float messages[kRows][kBlocks][2][4] = {};
  add_messages<T, kPairBlocks>(node, queue, weights, chunk, 0, node.shape.hidden_blocks, messages);
  maxima.meet(messages, queue);
}

constexpr int kPoolWarps = 8;

template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners, bool kSharedWeights>
__global__ void __launch_bounds__(kPoolWarps* kWarp)
    pool(const Tensors tensors, const Shape shape) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  WarpScratch* const scratch = ptx::shared_memory<WarpScratch>();
  float* const row = pooled_row(tensors.in, shape, scratch[warp], blockIdx.x * kPoolWarps + warp);
  const uint4* weights = reinterpret_cast<const uint4*>(tensors.in.workspace);
  if constexpr (kSharedWeights) {
    uint4* const copy = reinterpret_cast<uint4*>(scratch + kPoolWarps);
    const int size = all_weight_blocks(shape) * WeightBlock<T>::kSize;
    _Pragma("unroll 8") for (int i = threadIdx.x; i < size; i += blockDim.x) copy[i] = weights[i];
    weights = copy;
  }
  // A block's nodes are neighbours, so their graph's `other` stays in L1. Its warps take them as
  // they come free, since degrees differ.
  __shared__ int taken;
  if (threadIdx.x == 0) taken = 0;
  __syncthreads();
  const i64 all_nodes = shape.graphs * shape.nodes;
  const i64 begin = all_nodes * blockIdx.x / gridDim.x;
  const i64 end = all_nodes * (blockIdx.x + 1) / gridDim.x;
  const auto take_node = [&] {
    return begin + __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&taken, 1) : 0, 0);
  };

  for (i64 index = take_node(); index < end; index = take_node()) {
    const i64 graph = index / shape.nodes;
    const Node<T, Pair, kPacked> node(tensors.in, shape, graph, index - graph * shape.nodes);
    const Mask* const mask = mask_row<Mask>(tensors.in, shape, graph, node.i);
    prefetch_mask(mask, shape, node.i, kPoolWarps);
    NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      EdgeQueue<Mask> queue(scratch[warp].ring, mask, shape.mask_strides[2], shape.nodes);
      Maxima<kBlocks, kWinners> maxima;
      while (const int size = queue.next_tile([&](int j) { node.prefetch_pair(j); })) {
        if (size > 16) {
          pool_tile<T, kPairBlocks, 2>(node, queue, weights, chunk, maxima);
        } else {
          pool_tile<T, kPairBlocks, 1>(node, queue, weights, chunk, maxima);
        }
      }
      maxima.finish(tensors, shape, index, chunk * 16 * kBlocks, queue.found_any(), row);
    }
    __syncwarp();
    normalize<3>(tensors, shape, row, graph, node.i, lane, kWarp);
  }
}

constexpr int kTeamWarps = 6;

// Each warp leaves its part of the messages in shared memory. Then warp w adds up block w of them.
template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners>
__global__ void __launch_bounds__(kTeamWarps* kWarp)
    pool_in_teams(const Tensors tensors, const Shape shape) {
  static_assert(kBlocks <= kTeamWarps);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  WarpScratch* const scratch = ptx::shared_memory<WarpScratch>();
  // [warp][block][rows and half][lane]
  Quad* const parts = reinterpret_cast<Quad*>(scratch + kTeamWarps) + lane;
  const auto part = [&](int w, int block, int at) -> Quad& {
    return parts[((w * kBlocks + block) * 4 + at) * kWarp];
  };
  float* const row = pooled_row(tensors.in, shape, scratch[0], blockIdx.x);
  const uint4* const weights = reinterpret_cast<const uint4*>(tensors.in.workspace);
  const u32 graph = blockIdx.x / u32(shape.nodes);
  const Node<T, Pair, kPacked> node(tensors.in, shape, graph, blockIdx.x - graph * shape.nodes);
  const Mask* const mask = mask_row<Mask>(tensors.in, shape, graph, node.i);
  constexpr int kStep = Hidden<T>::kBlocks;
  const int steps = int(shape.hidden_blocks) / kStep;
  const int begin = steps * warp / kTeamWarps * kStep,
            end = steps * (warp + 1) / kTeamWarps * kStep;

  NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
    EdgeQueue<Mask> queue(scratch[warp].ring, mask, shape.mask_strides[2], shape.nodes);
    Maxima<1, kWinners> maxima;
    while (queue.next_tile([&](int j) { node.prefetch_pair(j); })) {
      float messages[2][kBlocks][2][4] = {};
      add_messages<T, kPairBlocks>(node, queue, weights, chunk, begin, end, messages);
      __syncthreads();
      UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
        const float (&four)[4] = messages[at / 2 % 2][at / 4][at % 2];
        part(warp, at / 4, at % 4) = {four[0], four[1], four[2], four[3]};
      }
      __syncthreads();
      if (warp >= kBlocks) continue;
      float sums[2][1][2][4] = {};
      UNROLL for (int at = 0; at < 4 * kTeamWarps; ++at) {
        const Quad four = part(at / 4, warp, at % 4);
        UNROLL for (int i = 0; i < 4; ++i) sums[at / 2 % 2][0][at % 2][i] += four.at[i];
      }
      maxima.meet(sums, queue);
    }
    if (warp >= kBlocks) continue;
    maxima.finish(tensors, shape, blockIdx.x, (chunk * kBlocks + warp) * 16, queue.found_any(),
                  row);
  }
  __syncthreads();
  normalize<1>(tensors, shape, row, graph, node.i, threadIdx.x, blockDim.x);
}
