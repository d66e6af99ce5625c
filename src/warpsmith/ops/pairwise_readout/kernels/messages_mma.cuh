// Pushes a tile of edges through both layers on the tensor cores. The hidden layer exists only in
// registers, 16 units at a time.
#pragma once

#include "readout.cuh"

// Adds what the hidden blocks from `begin` to `end` give to the messages of 16 · kRows edges, in
// the 16 · kBlocks dimensions of `chunk`. The pair features stay in registers if they are
// kPairBlocks blocks, and are read again and again if that is 0.
template <class T, int kPairBlocks, int kRows, int kBlocks, class Node, class Queue>
__device__ void add_messages(const Node& node, const Queue& queue, const uint4* weights, int chunk,
                             int begin, int end, float (&messages)[kRows][kBlocks][2][4]) {
  const Shape& shape = node.shape;
  using A = typename Mma<T>::A;
  constexpr int kStep = Hidden<T>::kBlocks;
  const int t = threadIdx.x % 4;
  const int pair_blocks = kPairBlocks ? kPairBlocks : shape.pair_blocks;
  const uint4* pair_weights =
      weights + threadIdx.x % kWarp + begin * pair_blocks * WeightBlock<T>::kSize;
  const int first_out =
      pair_weight_blocks(shape) + (chunk * int(shape.hidden_blocks) + begin) * kBlocks;
  const uint4* out_weights = weights + threadIdx.x % kWarp + first_out * WeightBlock<T>::kSize;

  const T* others[2 * kRows];
  Vec<T> next_others[2 * kRows];
  const float* own = node.own + begin * 16 + Hidden<T>::unit(0, t);
  Vec<float> next_own[kStep];
  UNROLL for (int step = 0; step < kStep; ++step) {
    next_own[step] = Vec<float>::load(own + 4 * step);
  }
  UNROLL for (int r = 0; r < 2 * kRows; ++r) {
    others[r] = node.other(queue.edge(r)) + begin * 16 + Hidden<T>::unit(0, t);
    next_others[r] = Vec<T>::load(others[r]);
  }
  const auto load_pairs = [&](int m, int block) {
    const auto load = [&](int r) {
      return node.template pair_operand<T, (kPairBlocks > 0)>(queue.edge(r), block);
    };
    return Mma<T>::rows(load(2 * m), load(2 * m + 1));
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
      next_others[r] = Vec<T>::load(others[r] += 16 * kStep);
    }
    own += 16 * kStep;
    UNROLL for (int step = 0; step < kStep; ++step) {
      next_own[step] = Vec<float>::load(own + 4 * step);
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
        const auto w = WeightBlock<T>::load(out_weights, step * kBlocks + block);
        UNROLL for (int m = 0; m < kRows; ++m) {
          Mma<T>::multiply(messages[m][block][0], activations[m], w.half[0]);
          Mma<T>::multiply(messages[m][block][1], activations[m], w.half[1]);
        }
      }
    }
    pair_weights += kStep * pair_blocks * WeightBlock<T>::kSize;
    out_weights += kStep * kBlocks * WeightBlock<T>::kSize;
  }
}
