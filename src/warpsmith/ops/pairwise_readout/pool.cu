// The readout's work for each edge. A warp takes one node at a time, and pushes tiles of its live
// edges through both layers on the tensor cores. The hidden layer exists only in registers, 16
// units at a time, and the messages only until they have met the running maximum.
#include "edge_queue.cuh"
#include "readout.cuh"

struct Tensors {
  Inputs in;
  void* out;
  float* pooled;  // null unless the backward pass needs it
  int* winners;   // likewise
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

// The messages of 16 · kRows edges, in 16 · kBlocks dimensions, meet `best`. The pair features
// stay in registers if they are kPairBlocks blocks, and are read again and again if that is 0.
template <int kRows, int kBlocks, int kPairBlocks, class T, class Node, class Queue, class Maximum>
__device__ void pool_tile(const Node& node, const Queue& queue, const uint4* pair_weights,
                          const uint4* out_weights, Maximum (&best)[4 * kBlocks]) {
  const Shape& shape = node.shape;
  using A = typename Mma<T>::A;
  constexpr int kStep = Hidden<T>::kBlocks;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int hidden_blocks = shape.hidden_blocks;
  const int pair_blocks = kPairBlocks ? kPairBlocks : shape.pair_blocks;

  const T* others[2 * kRows];
  Pack<T> next_others[2 * kRows];
  const float* own = node.own + Hidden<T>::unit(0, t);
  Pack<float> next_own[kStep];
  UNROLL for (int step = 0; step < kStep; ++step) next_own[step] = Pack<float>::load(own + 4 * step);
  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    others[r] = node.other(queue.edge(8 * r + g)) + Hidden<T>::unit(0, t);
    next_others[r] = Pack<T>::load(others[r]);
  }
  const auto load_pairs = [&](int m, int block) {
    return Mma<T>::rows(node.pair(queue.edge(16 * m + g), block),
                        node.pair(queue.edge(16 * m + 8 + g), block));
  };
  A pairs[kRows][kPairBlocks ? kPairBlocks : 1];
  UNROLL for (int i = 0; i < kRows * kPairBlocks; ++i) {
    pairs[i % kRows][i / kRows] = load_pairs(i % kRows, i / kRows);
  }

  float messages[kRows][2 * kBlocks][4] = {};
  NO_UNROLL for (int first = 0; first < hidden_blocks; first += kStep) {
    float hidden[kStep][kRows][2][4];
    UNROLL for (int step = 0; step < kStep; ++step) {
      UNROLL for (int r = 0; r < 2 * kRows; ++r) {
        UNROLL for (int i = 0; i < 4; ++i) {
          hidden[step][r / 2][i / 2][r % 2 * 2 + i % 2] = next_own[step][i] + next_others[r][4 * step + i];
        }
      }
    }
    // The last step reads a little past its rows, for which the workspace has room.
    UNROLL for (int r = 0; r < 2 * kRows; ++r) next_others[r] = Pack<T>::load(others[r] += 16 * kStep);
    own += 16 * kStep;
    UNROLL for (int step = 0; step < kStep; ++step) next_own[step] = Pack<float>::load(own + 4 * step);

    UNROLL for (int step = 0; step < kStep; ++step) {
      const auto add_pair_block = [&](int block) {
        const auto weights =
            WeightBlock<T>::load(pair_weights, step * pair_blocks + block);
        UNROLL for (int m = 0; m < kRows; ++m) {
          const A a = kPairBlocks ? pairs[m][kPairBlocks ? block : 0] : load_pairs(m, block);
          Mma<T>::multiply(hidden[step][m][0], a, weights.half[0]);
          Mma<T>::multiply(hidden[step][m][1], a, weights.half[1]);
        }
      };
      if constexpr (kPairBlocks) {
        UNROLL for (int block = 0; block < kPairBlocks; ++block) add_pair_block(block);
      } else {
        NO_UNROLL for (int block = 0; block < pair_blocks; ++block) add_pair_block(block);
      }
    }

    UNROLL for (int step = 0; step < kStep; ++step) {
      A activations[kRows];
      UNROLL for (int m = 0; m < kRows; ++m) {
        Quad upper, lower;
        UNROLL for (int i = 0; i < 4; ++i) {
          upper.at[i] = Hidden<T>::silu(hidden[step][m][i / 2][i % 2]);
          lower.at[i] = Hidden<T>::silu(hidden[step][m][i / 2][i % 2 + 2]);
        }
        activations[m] = Mma<T>::rows(upper, lower);
      }
      UNROLL for (int block = 0; block < kBlocks; ++block) {
        const auto weights =
            WeightBlock<T>::load(out_weights, step * kBlocks + block);
        UNROLL for (int m = 0; m < kRows; ++m) {
          Mma<T>::multiply(messages[m][2 * block], activations[m], weights.half[0]);
          Mma<T>::multiply(messages[m][2 * block + 1], activations[m], weights.half[1]);
        }
      }
    }
    pair_weights += kStep * pair_blocks * WeightBlock<T>::kSize;
    out_weights += kStep * kBlocks * WeightBlock<T>::kSize;
  }

  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    const int j = queue.edge(8 * r + g);
    UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
      best[i].meet(messages[r / 2][i / 2][r % 2 * 2 + i % 2], j);
    }
  }
}

// A node's pooled messages, spread over the lanes of its warp. The latest chunk is in registers,
// and any earlier ones in memory that only the same lane reads again.
template <int kBlocks>
struct Pooled {
  using Rows = Fold<4 * kBlocks, 4, kWarp>;
  static constexpr int kKept = Rows::kKept;
  const Shape& shape;
  float* memory;
  float latest[kKept];

  // The dimension of the lane's k-th value, or D if it has none.
  __device__ int dimension(int chunk, int k) const {
    const int lane = threadIdx.x % kWarp, at = Rows::first(lane) + k;
    const int d = chunk * 16 * kBlocks + at / 2 * 8 + lane % 4 * 2 + at % 2;
    return Rows::leads(lane) ? min(d, int(shape.dim)) : int(shape.dim);
  }

  template <bool kWinners>
  __device__ void take(const Tensors& tensors, i64 node, int chunk, bool any_edge,
                       Best<kWinners> (&best)[4 * kBlocks]) {
    UNROLL for (int k = 0; k < kKept; ++k) {
      latest[k] = shape.b2.load(tensors.in.b2, 0, min(dimension(chunk, k), int(shape.dim) - 1));
    }
    Rows::reduce(best, threadIdx.x % kWarp, Best<kWinners>{});
    UNROLL for (int k = 0; k < kKept; ++k) {
      latest[k] = any_edge ? latest[k] + best[k].value : 0.0f;
      const int d = dimension(chunk, k);
      if (d == shape.dim) continue;
      if (kWinners || chunk + 1 < shape.chunks) memory[d] = latest[k];
      if constexpr (kWinners) tensors.winners[node * shape.dim + d] = best[k].edge;
    }
  }

  template <class Term>
  __device__ float mean_of(Term term) const {
    float sum = 0.0f;
    NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      UNROLL for (int k = 0; k < kKept; ++k) {
        if (dimension(chunk, k) < shape.dim) sum += term(value(chunk, k));
      }
    }
    return warp_reduce(sum) / float(shape.dim);
  }

  __device__ float value(int chunk, int k) const {
    return chunk + 1 == shape.chunks ? latest[k] : memory[dimension(chunk, k)];
  }

  // out = node + layer_norm(pooled)
  __device__ void normalize(const Tensors& tensors, i64 graph, i64 i) const {
    const float mean = mean_of([](float x) { return x; });
    const float variance = mean_of([=](float x) { return (x - mean) * (x - mean); });
    const float inverse_std = rsqrtf(variance + shape.eps);
    const int node_bytes = shape.node.type == Operand::kFloat ? 4 : 2;
    const char* const nodes =
        static_cast<const char*>(tensors.in.nodes) + graph * shape.node_graph_stride * node_bytes;
    NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      float weight[kKept], bias[kKept], residual[kKept];
      UNROLL for (int k = 0; k < kKept; ++k) {
        const int d = min(dimension(chunk, k), int(shape.dim) - 1);
        weight[k] = shape.norm_weight.load(tensors.in.norm_weight, 0, d);
        bias[k] = shape.norm_bias.load(tensors.in.norm_bias, 0, d);
        residual[k] = shape.node.load(nodes, i, d);
      }
      UNROLL for (int k = 0; k < kKept; ++k) {
        if (dimension(chunk, k) == shape.dim) continue;
        const float normal = fmaf((value(chunk, k) - mean) * inverse_std, weight[k], bias[k]);
        shape.out.store(tensors.out, graph * shape.nodes + i, dimension(chunk, k), residual[k] + normal);
      }
    }
  }
};

template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners, bool kSharedWeights, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp) pool(const Tensors tensors, const Shape shape) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int* const ring = ptx::shared_memory<int>() + warp * kQueueEdges;
  const uint4* weights = reinterpret_cast<const uint4*>(tensors.in.workspace);
  if constexpr (kSharedWeights) {
    uint4* const copy = ptx::shared_memory<uint4>() + warps * kQueueEdges / 4;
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
    // Without a mask its strides are 0, so it stays null.
    const Mask* const mask = static_cast<const Mask*>(tensors.in.edge_mask) +
                             graph * shape.mask_strides[0] + node.i * shape.mask_strides[1];
    if (const int j = lane * 32; mask && j < shape.nodes && node.i + warps < shape.nodes) {
      ptx::prefetch(mask + warps * shape.mask_strides[1] + j * shape.mask_strides[2]);
    }
    float* const scratch = reinterpret_cast<float*>(tensors.in.workspace + shape.scratch_at);
    Pooled<kBlocks> pooled = {shape, (kWinners ? tensors.pooled : scratch) + index * shape.dim};
    const uint4* out_weights = weights + lane + pair_weight_blocks(shape) * WeightBlock<T>::kSize;

    NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      EdgeQueue<Mask> queue(ring, mask, shape.mask_strides[2], shape.nodes);
      Best<kWinners> best[4 * kBlocks];
      while (const int size = queue.next_tile([&](int j) { node.prefetch_pair(j); })) {
        if (size > 16) {
          pool_tile<2, kBlocks, kPairBlocks, T>(node, queue, weights + lane, out_weights, best);
        } else {
          pool_tile<1, kBlocks, kPairBlocks, T>(node, queue, weights + lane, out_weights, best);
        }
      }
      out_weights += shape.hidden_blocks * kBlocks * WeightBlock<T>::kSize;
      pooled.take(tensors, index, chunk, queue.found_any(), best);
    }
    pooled.normalize(tensors, graph, node.i);
  }
}
