// Tiles of 16 edges in registers, and the first layer on them.
//
// Split by input, the hidden layer is own[target] + other[source] + features · Wp + b1, where
// cuBLAS has computed the first two terms once for each node.
#pragma once

#include "edges.cuh"

// Four elements of type T from an aligned address, or zeros.
template <class T>
__device__ Quad load_four(const T* first, bool wanted = true) {
  return load_quad<true>(first, 0, wanted, 1);
}

template <class T>
__device__ void store_four(T* first, const Quad& quad) {
  Vec<T, 4>::of([&](int i) { return quad.at[i]; }).store(first);
}

__device__ inline void operator+=(Quad& sum, const Quad& term) {
  UNROLL for (int i = 0; i < 4; ++i) sum.at[i] += term.at[i];
}

// 16 rows of 16 columns, as two products leave them. The weights' columns are ordered so that a
// lane has four neighbours, in each of its two rows: one product's result is the next one's
// operand.
struct Tile {
  float halves[2][4] = {};

  __device__ float& at(int r, int i) { return halves[i / 2][2 * r + i % 2]; }

  __device__ Quad row(int r) const {
    return {halves[0][2 * r], halves[0][2 * r + 1], halves[1][2 * r], halves[1][2 * r + 1]};
  }

  __device__ void set_row(int r, const Quad& quad) {
    UNROLL for (int i = 0; i < 4; ++i) at(r, i) = quad.at[i];
  }

  template <class T>
  __device__ typename Mma<T>::A operand() const {
    return Mma<T>::rows(row(0), row(1));
  }

  template <class T>
  __device__ void add_product(const typename Mma<T>::A& a, const WeightBlock<T>& b) {
    UNROLL for (int half = 0; half < 2; ++half) Mma<T>::multiply(halves[half], a, b.half[half]);
  }
};

// As prepare.cu lays them out: b1 in float32, and then three matrices in blocks of
// [columns][terms]. Those are Wp, Wp for the backward pass, and w2 for the pass at hand.
template <class T>
struct Weights {
  float* bias;
  uint4 *pair, *pair_transposed, *out;

  __device__ Weights(const Inputs& in, const Shape& shape) {
    const i64 pair_size = shape.hidden_blocks * shape.pair_blocks * WeightBlock<T>::kSize;
    bias = reinterpret_cast<float*>(in.weights);
    pair = reinterpret_cast<uint4*>(bias + shape.width()) + threadIdx.x % kWarp;
    pair_transposed = pair + pair_size;
    out = pair_transposed + pair_size;
  }
};

template <class Types>
__device__ Quad load_features(const Inputs& in, const Shape& shape, const Edge& edge, int block) {
  const auto* const features = static_cast<const typename Types::Feature*>(in.features);
  return load_quad<Types::kPacked>(features + edge.row * shape.feature.row_stride,
                                   block * 16 + lane_column(), edge.exists() ? shape.pair_dim : 0,
                                   shape.feature.column_stride);
}

// A slice of the hidden layer, before its activation, for the lane's two edges. Where an
// edge does not exist it is b1.
template <class Types>
__device__ void first_layer(const Inputs& in, const Shape& shape, const Edge* edges, int slice,
                            Tile (&hidden)[2]) {
  using T = typename Types::T;
  const Weights<T> weights(in, shape);
  const int width = shape.width();
  UNROLL for (int b = 0; b < 2; ++b) {
    const int unit = slice * kSliceUnits + 16 * b + lane_column();
    const Quad bias = load_four(weights.bias + unit);
    const float *const own = in.projected + unit, *const other = own + width;
    UNROLL for (int r = 0; r < 2; ++r) {
      const Edge& edge = edges[r];
      Quad sum = load_four(own + i64(edge.target) * (2 * width), edge.exists());
      sum += load_four(other + i64(edge.source) * (2 * width), edge.exists());
      sum += bias;
      hidden[b].set_row(r, sum);
    }
  }
  if constexpr (Types::kHasFeatures) {
    const int pair_blocks = shape.pair_blocks;
    NO_UNROLL for (int block = 0; block < pair_blocks; ++block) {
      const auto features = Mma<T>::rows(load_features<Types>(in, shape, edges[0], block),
                                         load_features<Types>(in, shape, edges[1], block));
      UNROLL for (int b = 0; b < 2; ++b) {
        const int index = (2 * slice + b) * pair_blocks + block;
        hidden[b].add_product(features, WeightBlock<T>::load(weights.pair, index));
      }
    }
  }
}

// The same after the activation.
template <class Types>
__device__ void activations(const Inputs& in, const Shape& shape, const Edge* edges, int slice,
                            Tile (&tiles)[2]) {
  first_layer<Types>(in, shape, edges, slice, tiles);
  UNROLL for (int at = 0; at < 16; ++at) {
    float& h = tiles[at / 8].at(at / 4 % 2, at % 4);
    h = Types::Activation::at(h, shape.leak).value;
  }
}

// An edge's share of the gradient of its target's maxima: those that it has won.
template <class T>
__device__ Quad won_gradient(const T* grad, const int* winners, const Shape& shape,
                             const Edge& edge, int column) {
  const i64 at = i64(edge.target) * shape.out_width() + column;
  Quad quad = load_four(grad + at, edge.exists());
  uint4 four = {};
  if (edge.exists()) four = __ldg(reinterpret_cast<const uint4*>(winners + at));
  const u32 places[4] = {four.x, four.y, four.z, four.w};
  UNROLL for (int i = 0; i < 4; ++i) quad.at[i] = places[i] == edge.place ? quad.at[i] : 0.0f;
  return quad;
}
