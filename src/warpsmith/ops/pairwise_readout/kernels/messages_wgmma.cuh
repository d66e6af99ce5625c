// Pushes the tiles of a warpgroup through both layers with Hopper's 16-bit products. The tensor
// cores read the weights from shared memory once for all four warps, which leaves the warps the
// registers and the issue slots for the SiLU.
#pragma once

#include "readout.cuh"

constexpr int kStep = 2;  // hidden blocks that go through the layers together

// The compiler does not know that products run on, and must move nothing across their ends.
template <class Word, int N>
__device__ void pin(Word (&words)[N]) {
  UNROLL for (auto& word : words) {
    if constexpr (sizeof(word) == 4) {
      ptx::forget_origin(word);
    } else {
      pin(word);
    }
  }
}

template <class T, int kBlocks>
__device__ void multiply(float (&c)[kBlocks][2][4], const u32 (&a)[4], i64 b, bool adds = true) {
  if constexpr (kSame<T, Half>) {
    ptx::wgmma_half(c, a, b, adds);
  } else {
    ptx::wgmma_bfloat(c, a, b, adds);
  }
}

// From the order of WeightBlock to that of the products, where a step's blocks of Wp are
// neighbours.
template <int kPairBlocks, int kThreads>
__device__ void copy_weights(uint4* to, const uint4* from, const Shape& shape) {
  const int size = all_weight_blocks(shape) * kWarp;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < size; i += kThreads) {
    const uint4 piece = __ldg(from + i);
    int block = i / kWarp;
    if (block < pair_weight_blocks(shape)) {
      const int hidden = block / kPairBlocks;
      block = (hidden / kStep * kPairBlocks + block % kPairBlocks) * kStep + hidden % kStep;
    }
    u32* const words = reinterpret_cast<u32*>(to + block * kWarp) + i % kWarp;
    words[0] = piece.x, words[kWarp] = piece.y;
    words[2 * kWarp] = piece.z, words[3 * kWarp] = piece.w;
  }
}

// b2 as weights, for a product with ones: each column has it as its first term, and then zeros.
template <class T, int kThreads>
__device__ void copy_bias(uint4* to, int blocks, const Inputs& in, const Shape& shape) {
  for (int word = threadIdx.x; word < blocks * 4 * kWarp; word += kThreads) {
    const int d = word / 64 * 8 + word % 64 / 4;
    const bool first_term = word % 64 < 32 && word % 4 == 0;
    const float bias = shape.b2.load(in.b2, 0, d, first_term && d < shape.dim);
    reinterpret_cast<u32*>(to)[word] = to_pair<T>(bias, 0.0f);
  }
}

// Where a lane finds the terms of a node's edges. Plans keep the strides within 32 bits.
template <class T, class Node>
struct Sources {
  const Node& node;
  const float* own;
  const char *others, *pairs;

  __device__ Sources(const Node& node) : node(node) {
    const int t = threadIdx.x % 4;
    own = node.own + Hidden<T>::unit(0, t);
    others = reinterpret_cast<const char*>(node.others + Hidden<T>::unit(0, t));
    pairs = reinterpret_cast<const char*>(node.pairs + 4 * t * node.shape.pair_strides[3]);
    ptx::forget_origin(own), ptx::forget_origin(others), ptx::forget_origin(pairs);
  }

  __device__ const T* other(u32 j) const {
    return reinterpret_cast<const T*>(others + i64(j) * u32(node.width() * sizeof(T)));
  }

  __device__ auto pair(u32 j) const {
    const u32 stride = u32(node.shape.pair_strides[2]) * u32(sizeof(*node.pairs));
    return reinterpret_cast<decltype(node.pairs)>(pairs + i64(j) * stride);
  }
};

// A lane's two edges of a tile, and what they bring to the hidden layer.
template <class T, bool kPacked, int kPairBlocks>
class Tile {
 public:
  int size;

  // Starts the loads of the queue's next tile.
  template <class Sources, class Queue>
  __device__ Tile(const Sources& sources, Queue& queue) {
    const Shape& shape = sources.node.shape;
    size = queue.next_tile([&](int j) {
      if (int(shape.pair_dim)) ptx::prefetch(sources.pair(j));
    });
    own_at_ = sources.own;
    UNROLL for (int r = 0; r < 2; ++r) {
      edges_[r] = size ? queue.edge(r) : 0;
      others_at_[r] = sources.other(edges_[r]);
    }
    const int features = size ? int(shape.pair_dim) - threadIdx.x % 4 * 4 : 0;
    load_terms();
    UNROLL for (int at = 0; at < 2 * kPairBlocks; ++at) {
      pairs_[at / 2][at % 2] = load_operand<T, kPacked, true>(
          sources.pair(edges_[at % 2]), at / 2 * 16, features, shape.pair_strides[3]);
    }
  }

  __device__ int edge(int r) const { return edges_[r]; }

  // Without the choice, the compiler sorts the words as soon as it has asked for them, and waits.
  __device__ void take_pairs(u32 (&pairs)[kPairBlocks][4]) const {
    UNROLL for (int at = 0; at < 4 * kPairBlocks; ++at) {
      pairs[at / 4][at % 4] = size > 0 ? pairs_[at / 4][at % 2].words[at / 2 % 2] : at;
    }
  }

  // Starts the loads of own[i] and other[j] for one step after another. After the last step it
  // reads a little past the rows, for which the workspace has room.
  __device__ void load_terms() {
    UNROLL for (int r = 0; r < 2; ++r) others_[r] = Vec<T>::load(others_at_[r] + unit_);
    UNROLL for (int b = 0; b < kStep; ++b) own_[b] = Vec<float>::load(own_at_ + unit_ + 4 * b);
    unit_ += 16 * kStep;
  }

  __device__ void take_terms(float (&hidden)[kStep][2][4]) const {
    UNROLL for (int at = 0; at < 8 * kStep; ++at) {
      const int block = at / 8, r = at / 4 % 2, i = at % 4;
      hidden[block][i / 2][2 * r + i % 2] = own_[block][i] + others_[r][4 * block + i];
    }
  }

 private:
  int edges_[2];
  const float* own_at_;
  const T* others_at_[2];
  u32 unit_ = 0;
  Vec<float> own_[kStep];
  Vec<T> others_[2];
  typename Mma<T>::B pairs_[kPairBlocks][2];
};

// Finds the messages of the warpgroup's four tiles, but for a wait on the last products. A step's
// second layer runs with the next step's first. The steps are unrolled if kSteps is their number.
template <int kSteps, class T, bool kPacked, int kPairBlocks, int kBlocks>
__device__ void start_messages(Tile<T, kPacked, kPairBlocks>& tile, i64 pair_weights,
                               i64 out_weights, i64 bias, int steps,
                               float (&messages)[kBlocks][2][4]) {
  constexpr int kBlockSize = WeightBlock<T>::kSize;
  float hidden[kStep][2][4];
  u32 pairs[kPairBlocks][4], activations[kStep][4];
  const auto first_layer = [&] {
    tile.take_terms(hidden);
    pin(hidden);
    ptx::begin_products();
    UNROLL for (int block = 0; block < kPairBlocks; ++block, pair_weights += kStep * kBlockSize) {
      multiply<T>(hidden, pairs[block], pair_weights);
    }
  };
  const auto activate = [&] {
    ptx::await_products();
    pin(hidden), pin(messages);
    UNROLL for (int at = 0; at < 4 * kStep; ++at) {
      const float* const two = hidden[at / 4][at / 2 % 2] + at % 2 * 2;
      activations[at / 4][at % 4] = to_pair<T>(Hidden<T>::silu(two[0]), Hidden<T>::silu(two[1]));
    }
    pin(activations);
  };
  const auto second_layer = [&](bool adds) {
    UNROLL for (int block = 0; block < kStep; ++block, out_weights += kBlocks * kBlockSize) {
      multiply<T>(messages, activations[block], out_weights, adds || block > 0);
    }
  };

  tile.take_pairs(pairs);
  pin(pairs);
  first_layer();
  ptx::end_products();
  tile.load_terms();
  _Pragma("unroll (kSteps ? kSteps : 1)") for (int step = 1; step < steps; ++step) {
    activate();
    first_layer();
    second_layer(step > 1);
    ptx::end_products();
    tile.load_terms();
  }
  activate();
  u32 ones[4];
  UNROLL for (u32& two : ones) two = to_pair<T>(1.0f, 1.0f);
  pin(ones);
  ptx::begin_products();
  second_layer(steps > 1);
  multiply<T>(messages, ones, bias);
  ptx::end_products();
}
