// The largest message of each node and dimension, and its edge.
//
// Whenever a run's target changes, its maxima go into an atomic maximum of 64-bit keys: the value
// above, and the edge below. That gives the same bits in any order, so the list need not be sorted.
#include "../../device/best.cuh"
#include "tiles.cuh"

struct Tensors {
  Inputs in;
  u64* keys;              // (N, padded D_out), transposed. Zeroed, which is below every key
  int* stray;             // zeroed, or null
  const float* messages;  // (end − first, padded D_out), if cuBLAS has made them
  void* out;              // (N, D_out)
  int* winners;           // (N, padded D_out), -1 where a node has no edge
};

// Floats in their order, with NaN on top. Of two edges that tie, the earlier has the larger key.
__device__ inline u64 to_key(Best<true> best) {
  const u32 bits = __float_as_uint(best.value);
  return u64(bits ^ (u32(int(bits) >> 31) | 0x80000000u)) << 32 | ~u32(best.edge);
}

__device__ inline Best<true> from_key(u64 key) {
  const u32 bits = key >> 32;
  return {__uint_as_float(bits ^ (u32(int(~bits) >> 31) | 0x80000000u)), int(~u32(key))};
}

// The messages of a tile in kBlocks blocks of dimensions, without b2. The hidden layer exists
// only in registers, a slice at a time.
template <class Types, int kBlocks>
__device__ void find_messages(const Inputs& in, const Shape& shape, const Edge* edges,
                              int first_block, Tile (&messages)[kBlocks]) {
  using T = typename Types::T;
  const uint4* const weights = Weights<T>(in, shape).out;
  const int depth = shape.hidden_blocks;
  NO_UNROLL for (int slice = 0; slice < shape.slices(); ++slice) {
    Tile hidden[2];
    activations<Types>(in, shape, edges, slice, hidden);
    UNROLL for (int b = 0; b < 2; ++b) {
      const auto a = hidden[b].operand<T>();
      UNROLL for (int n = 0; n < kBlocks; ++n) {
        const int index = (first_block + n) * depth + 2 * slice + b;
        messages[n].add_product(a, WeightBlock<T>::load(weights, index));
      }
    }
  }
}

constexpr u32 kFewEdges = 8;

// A warp has kBlocks blocks of dimensions. It makes their messages if kFused, and reads them if
// not.
template <class Types, int kBlocks, bool kFused, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    maximize_runs(const Tensors tensors, const Shape shape) {
  const Inputs& in = tensors.in;
  const Walker walker(int(shape.out_blocks) / kBlocks);
  if (walker.is_idle(in)) return;
  const int column = walker.part * kBlocks * 16 + lane_column();
  int target = -1;
  u32 met = 0;  // edges of the target
  Best<true> best[kBlocks][4];
  const auto flush = [&] {
    if (target < 0) return;
    u64* const keys = tensors.keys + i64(target) * shape.out_width() + transposed_place(column, 0);
    // In an unsorted list a hub comes up again and again, and its atomics would form a queue. So
    // what is no news is dropped. A key that is out of date only lets more through.
    u32 known[4 * kBlocks] = {};
    if (met <= kFewEdges) {
      UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
        known[at] = reinterpret_cast<const u32*>(keys + transposed_place(at / 4 * 16, at % 4))[1];
      }
    }
    UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
      const u64 key = to_key(best[at / 4][at % 4]);
      if (u32(key >> 32) >= known[at]) atomicMax(keys + transposed_place(at / 4 * 16, at % 4), key);
    }
  };
  walker.walk<Types>(in, shape, tensors.stray, [&](const Edge* edges) {
    Tile messages[kBlocks];
    if constexpr (kFused) {
      find_messages<Types>(in, shape, edges, walker.part * kBlocks, messages);
    } else {
      UNROLL for (int at = 0; at < 2 * kBlocks; ++at) {
        const int r = at / kBlocks, n = at % kBlocks;
        const float* const row = tensors.messages + (edges[r].place - in.first) * shape.out_width();
        messages[n].set_row(r, load_four(row + column + 16 * n, edges[r].exists()));
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      if (edges[r].target != target) {
        flush();
        target = edges[r].target, met = 0;
        UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
          best[at / 4][at % 4] = {-kInfinity, int(edges[r].place)};
        }
      }
      ++met;
      UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
        best[at / 4][at % 4].meet(messages[at / 4].at(r, at % 4), edges[r].place);
      }
    }
  });
  flush();
}

// A thread for every four keys.
template <class T>
__global__ void finish_maxima(const Tensors tensors, const Shape shape) {
  const int quads = shape.out_width() / 4, dim = shape.out_dim;
  const bool stray = tensors.stray && *tensors.stray;
  NO_UNROLL for (i64 item = blockIdx.x * blockDim.x + threadIdx.x; item < tensors.in.nodes * quads;
                 item += gridDim.x * blockDim.x) {
    const i64 node = item / quads;
    const int column = 4 * (item - node * quads);
    u32 winners[4];
    Quad out;
    UNROLL for (int i = 0; i < 4; ++i) {
      const Best<true> best =
          from_key(tensors.keys[node * 4 * quads + transposed_place(column, i)]);
      const float bias =
          shape.b2.load(tensors.in.b2, 0, column + i, tensors.in.b2 && column + i < dim);
      out.at[i] = stray ? kNaN : best.edge < 0 ? 0.0f : best.value + bias;
      winners[i] = best.edge;
    }
    ptx::store(tensors.winners + 4 * item, winners[0], winners[1], winners[2], winners[3]);
    T* const to = static_cast<T*>(tensors.out) + node * dim + column;
    if (dim % 4 == 0) {
      if (column < dim) store_four(to, out);
    } else {
      UNROLL for (int i = 0; i < 4; ++i) {
        if (column + i < dim) to[i] = from_float<T>(out.at[i]);
      }
    }
  }
}
