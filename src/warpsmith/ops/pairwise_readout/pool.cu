// The readout's work for each edge. A warp takes one node at a time, and pushes tiles of its live
// edges through both layers on the tensor cores. The hidden layer exists only in registers, 16
// units at a time, and the messages only until they have met the running maximum.
#include "edge_queue.cuh"
#include "forward.cuh"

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

// What a node's edges read.
template <class T, class Pair>
struct Edges {
  const float* own;   // this node's
  const T* others;    // its graph's
  const Pair* pairs;  // this node's
  const uint4 *pair_weights, *out_weights;
};

// The messages of 16 · kRows edges, in 16 · kBlocks dimensions, meet `best`. The pair features
// stay in registers if they are kPairBlocks blocks, and are read again and again if that is 0.
template <int kRows, int kBlocks, int kPairBlocks, class T, class Pair, class Queue, class Maximum>
__device__ void pool_tile(const Edges<T, Pair>& edges, const Queue& queue, const Shape& shape,
                          Maximum (&best)[4 * kBlocks]) {
  using A = typename Mma<T>::A;
  constexpr int kStep = Hidden<T>::kBlocks;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int hidden_blocks = shape.hidden_blocks;
  const int pair_blocks = kPairBlocks ? kPairBlocks : shape.pair_blocks;

  const T* others[2 * kRows];
  Pack<T> next_others[2 * kRows];
  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    others[r] = edges.others + i64(queue.edge(8 * r + g)) * hidden_blocks * 16 + t * 4 * kStep;
    next_others[r] = Pack<T>::load(others[r]);
  }
  const auto load_pairs = [&](int m, int block) {
    const auto load = [&](int r) {
      return load_quad(edges.pairs + queue.edge(8 * r + g) * shape.pair_strides[2],
                       block * 16 + 4 * t, shape.pair_dim, shape.pair_strides[3],
                       shape.pairs_packed);
    };
    return Mma<T>::rows(load(2 * m), load(2 * m + 1));
  };
  A pairs[kRows][kPairBlocks ? kPairBlocks : 1];
  UNROLL for (int i = 0; i < kRows * kPairBlocks; ++i) {
    pairs[i % kRows][i / kRows] = load_pairs(i % kRows, i / kRows);
  }

  float messages[kRows][2 * kBlocks][4] = {};
  NO_UNROLL for (int first = 0; first < hidden_blocks; first += kStep) {
    float hidden[kStep][kRows][2][4];
    UNROLL for (int step = 0; step < kStep; ++step) {
      const auto own = Pack<float>::load(edges.own + first * 16 + Hidden<T>::unit(step, t));
      UNROLL for (int r = 0; r < 2 * kRows; ++r) {
        UNROLL for (int i = 0; i < 4; ++i) {
          hidden[step][r / 2][i / 2][r % 2 * 2 + i % 2] = own[i] + next_others[r][4 * step + i];
        }
      }
    }
    const int next = min(first + kStep, hidden_blocks - kStep);
    UNROLL for (int r = 0; r < 2 * kRows; ++r) next_others[r] = Pack<T>::load(others[r] + next * 16);

    UNROLL for (int step = 0; step < kStep; ++step) {
      const auto add_pair_block = [&](int block) {
        const auto weights =
            WeightBlock<T>::load(edges.pair_weights, (first + step) * pair_blocks + block);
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
            WeightBlock<T>::load(edges.out_weights, (first + step) * kBlocks + block);
        UNROLL for (int m = 0; m < kRows; ++m) {
          Mma<T>::multiply(messages[m][2 * block], activations[m], weights.half[0]);
          Mma<T>::multiply(messages[m][2 * block + 1], activations[m], weights.half[1]);
        }
      }
    }
  }

  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    const int j = queue.edge(8 * r + g);
    UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
      best[i].meet(messages[r / 2][i / 2][r % 2 * 2 + i % 2], j);
    }
  }
}

// out = node + layer_norm(pooled), by one warp.
__device__ inline void normalize(const Tensors& tensors, const Shape& shape, const float* pooled,
                                 i64 graph, i64 i) {
  const int lane = threadIdx.x % kWarp, dim = shape.dim;
  float sum = 0.0f, squares = 0.0f;
  for (int d = lane; d < dim; d += kWarp) sum += pooled[d];
  const float mean = warp_reduce(sum) / dim;
  for (int d = lane; d < dim; d += kWarp) squares += (pooled[d] - mean) * (pooled[d] - mean);
  const float inverse_std = rsqrtf(warp_reduce(squares) / dim + shape.eps);
  const int node_bytes = shape.node.type == Operand::kFloat ? 4 : 2;
  const char* const nodes =
      static_cast<const char*>(tensors.nodes) + graph * shape.node_graph_stride * node_bytes;
  NO_UNROLL for (int d = lane; d < dim; d += kWarp) {
    const float normal = fmaf((pooled[d] - mean) * inverse_std,
                              shape.norm_weight.load(tensors.norm_weight, 0, d),
                              shape.norm_bias.load(tensors.norm_bias, 0, d));
    shape.out.store(tensors.out, graph * shape.nodes + i, d, shape.node.load(nodes, i, d) + normal);
  }
}

template <class T, class Pair, class Mask, int kBlocks, int kPairBlocks, bool kWinners,
          bool kSharedWeights, int kWarps>
__global__ void __launch_bounds__(kWarps * kWarp) pool(const Tensors tensors, const Shape shape) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int* const ring = ptx::shared_memory<int>() + warp * kQueueEdges;
  const uint4* weights = reinterpret_cast<const uint4*>(tensors.workspace);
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
  const i64 all_nodes = shape.graphs * shape.nodes, hidden = shape.hidden_blocks * 16;
  const i64 begin = all_nodes * blockIdx.x / gridDim.x;
  const i64 end = all_nodes * (blockIdx.x + 1) / gridDim.x;

  while (true) {
    const i64 node = begin + __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&taken, 1) : 0, 0);
    if (node >= end) return;
    const i64 graph = node / shape.nodes, i = node - graph * shape.nodes;
    Edges<T, Pair> edges = {
        reinterpret_cast<const float*>(tensors.workspace + shape.own_at) + node * hidden,
        reinterpret_cast<const T*>(tensors.workspace + shape.other_at) + (node - i) * hidden,
        static_cast<const Pair*>(tensors.pair_feats) + graph * shape.pair_strides[0] +
            i * shape.pair_strides[1],
        weights, weights + pair_weight_blocks(shape) * WeightBlock<T>::kSize};
    // Without a mask its strides are 0, so it stays null.
    const Mask* const mask = static_cast<const Mask*>(tensors.edge_mask) +
                             graph * shape.mask_strides[0] + i * shape.mask_strides[1];
    float* const pooled =
        (kWinners ? tensors.pooled : reinterpret_cast<float*>(tensors.workspace + shape.pooled_at)) +
        node * shape.dim;
    const auto fetch_pair = [&](int j) {
      if (shape.pair_dim) ptx::prefetch(edges.pairs + j * shape.pair_strides[2]);
    };

    NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      EdgeQueue<Mask> queue(ring, mask, shape.mask_strides[2], shape.nodes);
      Best<kWinners> best[4 * kBlocks];
      while (const int size = queue.next_tile(fetch_pair)) {
        if (size > 16) {
          pool_tile<2, kBlocks, kPairBlocks>(edges, queue, shape, best);
        } else {
          pool_tile<1, kBlocks, kPairBlocks>(edges, queue, shape, best);
        }
      }
      edges.out_weights += shape.hidden_blocks * kBlocks * WeightBlock<T>::kSize;

      using Rows = Fold<4 * kBlocks, 4, kWarp>;
      Rows::reduce(best, lane, Best<kWinners>{});
      UNROLL for (int k = 0; k < Rows::kKept; ++k) {
        const int at = Rows::first(lane) + k;
        const int d = chunk * 16 * kBlocks + at / 2 * 8 + lane % 4 * 2 + at % 2;
        if (!Rows::leads(lane) || d >= shape.dim) continue;
        pooled[d] = queue.found_any() ? best[k].value + shape.b2.load(tensors.b2, 0, d) : 0.0f;
        if constexpr (kWinners) tensors.winners[node * shape.dim + d] = best[k].edge;
      }
    }
    __syncwarp();
    normalize(tensors, shape, pooled, graph, i);
  }
}
