// Pushes a tile of edges through both layers on the tensor cores. The hidden layer exists only in
// registers, 16 units at a time.
#ifndef WARPSMITH_MESSAGES_CUH
#define WARPSMITH_MESSAGES_CUH

#include "readout.cuh"

// The second layer, by each warp on its own.
struct ByWarp {
  template <class T, int kRows, int kBlocks, int kSteps>
  __device__ static void add(float (&messages)[kRows][kBlocks][2][4],
                             typename Mma<T>::A (&activations)[kSteps][kRows],
                             const uint4* weights) {
    UNROLL for (int at = 0; at < kSteps * kBlocks; ++at) {
      const auto w = WeightBlock<T>::load(weights + threadIdx.x % kWarp, at);
      UNROLL for (int m = 0; m < kRows; ++m) {
        Mma<T>::multiply(messages[m][at % kBlocks][0], activations[at / kBlocks][m], w.half[0]);
        Mma<T>::multiply(messages[m][at % kBlocks][1], activations[at / kBlocks][m], w.half[1]);
      }
    }
  }
};

// The second layer, by four warps in step. The tensor cores read the weights from shared memory
// themselves, once for all four, which leaves the warps free for SiLU.
struct ByWarpgroup {
  // Copies 16 bytes of the weights, from the order of WeightBlock to that of ptx::group_mma.
  __device__ static void lay_out(uint4 piece, int index, uint4* weights) {
    u32* const to = reinterpret_cast<u32*>(weights + index / kWarp * kWarp) + index % kWarp;
    to[0] = piece.x, to[kWarp] = piece.y, to[2 * kWarp] = piece.z, to[3 * kWarp] = piece.w;
  }

  template <class T, int kBlocks, int kSteps>
  __device__ static void add(float (&messages)[1][kBlocks][2][4],
                             typename Mma<T>::A (&activations)[kSteps][1], const uint4* weights) {
    static_assert(kBlocks % 2 == 0);
    auto& sums = messages[0];
    // The compiler does not know that the products run on, and must move nothing across their ends.
    const auto pin_sums = [&] {
      UNROLL for (int i = 0; i < 8 * kBlocks; ++i) {
        ptx::forget_origin(sums[i / 8][i / 4 % 2][i % 4]);
      }
    };
    UNROLL for (int i = 0; i < 4 * kSteps; ++i) {
      ptx::forget_origin(activations[i / 4][0].words[i % 4]);
    }
    pin_sums();
    ptx::group_mma_begin();
    UNROLL for (int at = 0; at < kSteps * kBlocks; at += 2) {
      const u32* const a = activations[at / kBlocks][0].words;
      const int b = at * WeightBlock<T>::kSize;
      if constexpr (kSame<T, Half>) {
        ptx::group_mma_half(sums[at % kBlocks], sums[at % kBlocks + 1], a, weights, b);
      } else {
        ptx::group_mma_bfloat(sums[at % kBlocks], sums[at % kBlocks + 1], a, weights, b);
      }
    }
    ptx::group_mma_end();
    pin_sums();
  }
};

// Adds what the hidden blocks from `begin` to `end` give to the messages of 16 · kRows edges, in
// the 16 · kBlocks dimensions of `chunk`. The pair
// features stay in registers if they are kPairBlocks blocks, and are read again and again if that
// is 0.
template <class T, int kPairBlocks, class SecondLayer, int kRows, int kBlocks, class Node,
          class Queue>
__device__ void add_messages(const Node& node, const Queue& queue, const uint4* weights, int chunk,
                             int begin, int end, float (&messages)[kRows][kBlocks][2][4]) {
  const Shape& shape = node.shape;
  using A = typename Mma<T>::A;
  constexpr int kStep = Hidden<T>::kBlocks;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int pair_blocks = kPairBlocks ? kPairBlocks : shape.pair_blocks;
  const uint4* pair_weights =
      weights + threadIdx.x % kWarp + begin * pair_blocks * WeightBlock<T>::kSize;
  const int first_out =
      pair_weight_blocks(shape) + (chunk * int(shape.hidden_blocks) + begin) * kBlocks;
  const uint4* out_weights = weights + first_out * WeightBlock<T>::kSize;

  const T* others[2 * kRows];
  Pack<T> next_others[2 * kRows];
  const float* own = node.own + begin * 16 + Hidden<T>::unit(0, t);
  Pack<float> next_own[kStep];
  UNROLL for (int step = 0; step < kStep; ++step) {
    next_own[step] = Pack<float>::load(own + 4 * step);
  }
  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    others[r] = node.other(queue.edge(8 * r + g)) + begin * 16 + Hidden<T>::unit(0, t);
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

  NO_UNROLL for (int first = begin; first < end; first += kStep) {
    float hidden[kStep][kRows][2][4];
    UNROLL for (int step = 0; step < kStep; ++step) {
      UNROLL for (int r = 0; r < 2 * kRows; ++r) {
        UNROLL for (int i = 0; i < 4; ++i) {
          hidden[step][r / 2][i / 2][r % 2 * 2 + i % 2] =
              next_own[step][i] + next_others[r][4 * step + i];
        }
      }
    }
    // The last step reads a little past its rows, for which the workspace has room.
    UNROLL for (int r = 0; r < 2 * kRows; ++r) {
      next_others[r] = Pack<T>::load(others[r] += 16 * kStep);
    }
    own += 16 * kStep;
    UNROLL for (int step = 0; step < kStep; ++step) {
      next_own[step] = Pack<float>::load(own + 4 * step);
    }

    UNROLL for (int step = 0; step < kStep; ++step) {
      const auto add_pair_block = [&](int block) {
        const auto w = WeightBlock<T>::load(pair_weights, step * pair_blocks + block);
        UNROLL for (int m = 0; m < kRows; ++m) {
          const A a = kPairBlocks ? pairs[m][kPairBlocks ? block : 0] : load_pairs(m, block);
          Mma<T>::multiply(hidden[step][m][0], a, w.half[0]);
          Mma<T>::multiply(hidden[step][m][1], a, w.half[1]);
        }
      };
      if constexpr (kPairBlocks) {
        UNROLL for (int block = 0; block < kPairBlocks; ++block) add_pair_block(block);
      } else {
        NO_UNROLL for (int block = 0; block < pair_blocks; ++block) add_pair_block(block);
      }
    }

    A activations[kStep][kRows];
    UNROLL for (int at = 0; at < kStep * kRows; ++at) {
      const int step = at / kRows, m = at % kRows;
      Quad upper, lower;
      UNROLL for (int i = 0; i < 4; ++i) {
        upper.at[i] = Hidden<T>::silu(hidden[step][m][i / 2][i % 2]);
        lower.at[i] = Hidden<T>::silu(hidden[step][m][i / 2][i % 2 + 2]);
      }
      activations[step][m] = Mma<T>::rows(upper, lower);
    }
    SecondLayer::template add<T>(messages, activations, out_weights);
    pair_weights += kStep * pair_blocks * WeightBlock<T>::kSize;
    out_weights += kStep * kBlocks * WeightBlock<T>::kSize;
  }
}

#endif
