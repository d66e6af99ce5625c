// The readout's work for each edge, where a warp for each node would leave the GPU or the tiles
// empty. The warps of a block share out the hidden units of one tile of edges.
//
//   pool_per_block     a block for each node, where nodes are few
//   pool_small_graphs  a block for eight nodes, where each has few edges
#include "messages_mma.cuh"
#include "pooling.cuh"

constexpr int kWarps = 6;

template <class T, int kBlocks, int kPairBlocks>
struct BlockTile {
  static_assert(kBlocks <= kWarps);

  // Leaves in shared memory what this warp's hidden blocks give to a tile.
  template <class Node, class Queue>
  __device__ static void find_share(const Inputs& in, const Node& node, const Queue& queue,
                                    int chunk) {
    constexpr int kStep = Hidden<T>::kBlocks;
    const int warp = threadIdx.x / kWarp, steps = int(node.shape.hidden_blocks) / kStep;
    const int begin = steps * warp / kWarps, end = steps * (warp + 1) / kWarps;
    float messages[2][kBlocks][2][4] = {};
    add_messages<T, kPairBlocks>(node, queue, reinterpret_cast<const uint4*>(in.workspace), chunk,
                                 begin * kStep, end * kStep, messages);
    UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
      const float (&four)[4] = messages[at / 2 % 2][at / 4][at % 2];
      share(warp, at / 4, at % 4) = {four[0], four[1], four[2], four[3]};
    }
  }

  // Warp w adds up block w of the shares.
  template <bool kWinners, class Queue>
  __device__ static void pool(const Queue& queue, Maxima<1, kWinners>& maxima) {
    __syncthreads();
    if (const int warp = threadIdx.x / kWarp; warp < kBlocks) {
      float sums[2][1][2][4] = {};
      UNROLL for (int at = 0; at < 4 * kWarps; ++at) {
        const Quad four = share(at / 4, warp, at % 4);
        UNROLL for (int i = 0; i < 4; ++i) sums[at / 2 % 2][0][at % 2][i] += four.at[i];
      }
      maxima.meet(sums, queue);
    }
    __syncthreads();
  }

  __device__ static Quad& share(int warp, int block, int rows_and_half) {
    const int quad = (warp * kBlocks + block) * 4 + rows_and_half;
    return ptx::shared_memory<Quad>()[quad * kWarp + threadIdx.x % kWarp];
  }

  // The shared memory after the warps' shares.
  template <class Scratch>
  __device__ static Scratch* scratch() {
    return reinterpret_cast<Scratch*>(ptx::shared_memory<Quad>() + kWarps * kBlocks * 4 * kWarp);
  }
};

template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_per_block(const Tensors tensors, const Shape shape) {
  using Work = BlockTile<T, kBlocks, kPairBlocks>;
  const int warp = threadIdx.x / kWarp;
  WarpScratch* const scratch = Work::template scratch<WarpScratch>();
  float* const row = pooled_row(tensors.in, shape, scratch[0], blockIdx.x);
  const u32 graph = blockIdx.x / u32(shape.nodes);
  const Node<T, Pair, kPacked> node(tensors.in, shape, graph, blockIdx.x - graph * shape.nodes);
  const Mask* const mask = mask_row<Mask>(tensors.in, shape, graph, node.i);

  NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
    EdgeQueue<Mask> queue(scratch[warp].ring, mask, shape.mask_strides[2], shape.nodes);
    Maxima<1, kWinners> maxima;
    while (queue.next_tile([&](int j) { node.prefetch_pair(j); })) {
      Work::find_share(tensors.in, node, queue, chunk);
      Work::pool(queue, maxima);
    }
    if (warp >= kBlocks) continue;
    maxima.finish(tensors, shape, blockIdx.x, (chunk * kBlocks + warp) * 16, queue.found_any(),
                  row);
  }
  __syncthreads();
  normalize<1>(tensors, shape, row, graph, node.i, threadIdx.x, blockDim.x);
}

constexpr int kBlockNodes = 8;

// The edges of a graph of up to 16 nodes, four for each node in a tile. The lanes 4g to 4g + 3 hold
// the rows g, g + 8, g + 16 and g + 24, so those go to the block's node g.
class SmallQueue {
 public:
  template <class Mask>
  __device__ static u32 live_edges(const Mask* mask, i64 stride, int nodes) {
    u32 live = 0;
    UNROLL for (int i = 0; i < 16; i += 4) {
      const int j = i + threadIdx.x % 4;
      if (j < nodes) live |= u32(!mask || to_float(mask[j * stride]) >= 0.5f) << j;
    }
    return warp_reduce(live, Sum{}, 1, 4);
  }

  __device__ explicit SmallQueue(u32 live) : left_(live) {}

  // A node that has run out repeats its last edge, which changes no maximum.
  __device__ bool next_tile() {
    const bool any = __any_sync(kAllLanes, left_ != 0);
    UNROLL for (int r = 0; r < 4; ++r, left_ &= left_ - 1) {
      edges_[r] = left_ ? __popc(~left_ & (left_ - 1)) : edges_[(r + 3) % 4];
    }
    return any;
  }

  __device__ int edge(int r) const { return edges_[r]; }

 private:
  u32 left_;
  int edges_[4] = {};
};

template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_small_graphs(const Tensors tensors, const Shape shape) {
  using Work = BlockTile<T, kBlocks, kPairBlocks>;
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, dim = shape.dim;
  float* const rows = Work::template scratch<float>();
  const u32 first = blockIdx.x * kBlockNodes, nodes = shape.nodes;
  const u32 count = min(u32(shape.graphs * nodes - first), u32(kBlockNodes));
  // Lanes past the last node do its work again, and leave the same results.
  const u32 index = first + min(u32(g), count - 1), graph = index / nodes;
  const Node<T, Pair, kPacked> node(tensors.in, shape, graph, index - graph * nodes);
  const u32 live = SmallQueue::live_edges(mask_row<Mask>(tensors.in, shape, graph, node.i),
                                          shape.mask_strides[2], nodes);

  NO_UNROLL for (int chunk = 0; chunk < shape.chunks; ++chunk) {
    SmallQueue queue(live);
    Maxima<1, kWinners> maxima;
    while (queue.next_tile()) {
      Work::find_share(tensors.in, node, queue, chunk);
      Work::pool(queue, maxima);
    }
    if (warp >= kBlocks) continue;
    maxima.template finish<4>(tensors, shape, index, (chunk * kBlocks + warp) * 16, live != 0,
                              rows + g * dim);
  }
  __syncthreads();
  NO_UNROLL for (u32 at = first + warp; at < first + count; at += kWarps) {
    normalize<3>(tensors, shape, rows + (at - first) * dim, at / nodes, at % nodes,
                 threadIdx.x % kWarp, kWarp);
  }
}
