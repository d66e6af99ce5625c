// `pool_per_warp` for Hopper's 16-bit products. A warp still has a node of its own, but the four of
// a warpgroup go in step.
#include "messages_wgmma.cuh"
#include "pooling.cuh"

// The winners take the registers of a fourth warp on each scheduler.
template <bool kWinners>
constexpr int kWgmmaWarps = kWinners ? 12 : 16;
constexpr int kWgmmaEdges = 16;  // for each warp

// Maxima of 16 bits take half the registers. The plain module rounds its messages too, and like
// them these include b2, which may cancel most of the rest.
template <class T, int kBlocks>
struct NarrowMaxima {
  u32 best[2 * kBlocks];

  __device__ NarrowMaxima() {
    UNROLL for (u32& two : best) two = to_pair<T>(-kInfinity, -kInfinity);
  }

  template <class Tile>
  __device__ void meet(const float (&messages)[1][kBlocks][2][4], const Tile&) {
    UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
      const float (&m)[4] = messages[0][i / 2][i % 2];
      const u32 two = to_pair<T>(ptx::max_or_nan(m[0], m[2]), ptx::max_or_nan(m[1], m[3]));
      best[i] = kSame<T, Half> ? ptx::max_halves(best[i], two) : ptx::max_bfloats(best[i], two);
    }
  }

  __device__ operator Maxima<kBlocks, false>() const {
    Maxima<kBlocks, false> wide;
    UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
      wide.best[i].value = Vec<T, 2>{best[i / 2]}[i % 2];
    }
    return wide;
  }
};

// Knowing the layers' sizes frees the registers that would count through them.
template <class T, class Pair, bool kPacked, class Mask, int kBlocks, int kPairBlocks,
          bool kWinners, int kChunks, int kSteps>
__global__ void __launch_bounds__(kWgmmaWarps<kWinners>* kWarp)
    pool_wgmma(const Tensors tensors, const Shape shape) {
  constexpr int kWarps = kWgmmaWarps<kWinners>;
  // The shuffle tells the compiler that a warp's lanes agree.
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  uint4* const weights = ptx::shared_memory<uint4>();
  uint4* const bias = weights + all_weight_blocks(shape) * kWarp;
  int* const rings = reinterpret_cast<int*>(bias + kChunks * kBlocks * kWarp);
  float* const row = reinterpret_cast<float*>(rings + kWarps * kQueueEdges) + warp * int(shape.dim);
  const i64 pair_weights = ptx::describe(weights);
  const int hidden_blocks = kSteps ? kStep * kSteps : shape.hidden_blocks;

  // A block's nodes are neighbours, so their graph's `other` stays in L1.
  const u32 nodes = shape.nodes, all_nodes = shape.graphs * nodes;
  const u32 each = all_nodes / gridDim.x, spare = all_nodes % gridDim.x;
  const u32 begin = blockIdx.x * each + min(blockIdx.x, spare);
  const u32 end = begin + each + (blockIdx.x < spare);
  // A warp with no node, or no more edges, still takes part in its warpgroup's products.
  const auto node_at = [&](u32 index) {
    index = min(index, end - 1);
    return Node<T, Pair, kPacked>(tensors.in, shape, index / nodes, index % nodes);
  };
  const auto first = node_at(begin + warp);
  prefetch_mask(mask_row<Mask>(tensors.in, shape, first.graph, first.i), shape, first.i, 0);
  copy_weights<kPairBlocks, kWarps * kWarp>(
      weights, reinterpret_cast<const uint4*>(tensors.in.workspace), shape);
  copy_bias<T, kWarps * kWarp>(bias, kChunks * kBlocks, tensors.in, shape);
  ptx::show_to_products();
  __syncthreads();

  NO_UNROLL for (u32 index = begin + warp; index - warp % 4 < end; index += kWarps) {
    const auto node = node_at(index);
    const Mask* const mask = mask_row<Mask>(tensors.in, shape, node.graph, node.i);
    prefetch_mask(mask, shape, node.i, kWarps);

    NO_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      const i64 out_weights =
          pair_weights + (kPairBlocks + chunk * kBlocks) * hidden_blocks * kWarp;
      const i64 out_bias =
          pair_weights +
          ((kPairBlocks + kChunks * kBlocks) * hidden_blocks + chunk * kBlocks) * kWarp;
      EdgeQueue<Mask, kWgmmaEdges> queue(rings + warp * kQueueEdges, mask, shape.mask_strides[2],
                                         nodes);
      Either<kWinners, Maxima<kBlocks, true>, NarrowMaxima<T, kBlocks>> running;
      const Sources<T, decltype(node)> sources(node);
      Tile<T, kPacked, kPairBlocks> tile(sources, queue);
      while (ptx::warpgroup_any(tile.size > 0)) {
        float messages[1][kBlocks][2][4];
        const auto done = tile;
        start_messages<kSteps>(tile, pair_weights, out_weights, out_bias, hidden_blocks / kStep,
                               messages[0]);
        tile = {sources, queue};
        ptx::await_products();
        pin(messages);
        if (done.size) running.meet(messages, done);
      }
      Maxima<kBlocks, kWinners> maxima = running;
      if (index < end) {
        maxima.template finish<kWarp, T>(tensors, shape, index, chunk * 16 * kBlocks,
                                         queue.found_any(), row);
      }
    }
    __syncwarp();
    if (index < end) normalize<3>(tensors, shape, row, node.graph, node.i, lane, kWarp);
  }
}
