// The readout's work for each edge, with a warp for each node: tiles of its live edges become
// messages, which last only until they have met the running maximum.
#include "messages_mma.cuh"
#include "pooling.cuh"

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
    pool_per_warp(const Tensors tensors, const Shape shape) {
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
