// A policy with an operand of every kind, a wide state, and no neutral padding.
#include "../../src/warpsmith/ops/reduction/reduction.cuh"

struct Sums {
  float squares, count, indices, unused[2];

  __device__ Sums operator+(Sums other) const {
    return {squares + other.squares, count + other.count, indices + other.indices};
  }
};

// y = (x + shift) · rsqrt(mean((x + shift)²)) · weight, and the mean of the indices that it saw.
template <class X, class Y>
struct RmsNorm : Policy {
  using Inputs = List<X>;
  using Outputs = List<Y>;
  using Results = List<float, float>;
  using Lookups = List<float, int>;
  enum { kX, kY, kScale, kMeanIndex, kWeight, kShift };

  using State = Sums;
  using Factor = Floats<2>;

  __device__ static void add(Sums& sums, auto each, const auto& line) {
    const float shift = read<kShift>(line);
    each([&](auto in) { sums = sums + Sums{(in + shift) * (in + shift), 1.0f, float(in.index)}; });
  }

  __device__ static Factor finish(Sums sums, const auto&) {
    return {rsqrtf(sums.squares / sums.count), sums.indices / sums.count};
  }

  __device__ static Floats<1> apply(Factor factor, auto in, const auto& line) {
    return {(in + read<kShift>(line)) * factor[0] * read<kWeight>(line, in.index)};
  }
};
