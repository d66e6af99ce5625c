// Lays out the weights for the tensor cores, a warp for each block, on every call: so a weight that
// changed in place takes effect at once.
#include "tiles.cuh"

// Block `index` of a matrix with `depth` blocks of terms. element(column, term) is zero outside it.
template <class T, class Element>
__device__ void lay_out(uint4* blocks, int index, int depth, Element element) {
  const int g = lane_group();
  WeightBlock<T> block;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int column = index / depth * 16 + g / 2 * 4 + 2 * half + g % 2;
    Quad quad;
    UNROLL for (int i = 0; i < 4; ++i) {
      quad.at[i] = element(column, index % depth * 16 + lane_column() + i);
    }
    block.half[half] = Mma<T>::column(quad);
  }
  block.store(blocks, index);
}

// kSecondLayer says whether the kernel that follows multiplies by w2.
template <class T, bool kBackward, bool kSecondLayer>
__global__ void prepare(const Inputs in, const Shape shape) {
  const Weights<T> weights(in, shape);
  if (const i64 h = blockIdx.x * blockDim.x + threadIdx.x; h < shape.width()) {
    weights.bias[h] = shape.b1.load(in.b1, 0, h, in.b1 && h < shape.hidden);
  }
  const auto pair = [&](int h, int p) {
    return shape.w1.load(in.w1, h, 2 * shape.dim + p, h < shape.hidden && p < shape.pair_dim);
  };
  const auto out = [&](int d, int h) {
    return shape.w2.load(in.w2, d, h, d < shape.out_dim && h < shape.hidden);
  };
  const auto transposed = [](auto element) {
    return [=](int column, int term) { return element(term, column); };
  };
  const int index = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (index < shape.hidden_blocks * shape.pair_blocks) {
    lay_out<T>(weights.pair, index, shape.pair_blocks, pair);
    if (kBackward)
      lay_out<T>(weights.pair_transposed, index, shape.hidden_blocks, transposed(pair));
  }
  if (kSecondLayer && index < shape.hidden_blocks * shape.out_blocks) {
    if (kBackward) lay_out<T>(weights.out, index, shape.out_blocks, transposed(out));
    if (!kBackward) lay_out<T>(weights.out, index, shape.hidden_blocks, out);
  }
}
