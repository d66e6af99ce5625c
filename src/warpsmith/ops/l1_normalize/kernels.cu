// y  = x / m, where m = max(weight · Σ|x|, eps)
// dx = (dy - sign(x) · weight · Σ(dy · x) / m) / m, without the second term where eps is the larger
#include "../reduction/reduction.cuh"

// A power of two that brings a sum well inside float's range. Without it 1 / m overflows where the
// inputs are subnormal, and dy · x at either end.
__device__ inline float boost_for(float size) {
  return size < 0x1p-60f ? 0x1p64f : size > 0x1p60f ? 0x1p-64f : 1.0f;
}

template <class Real, bool kBackward>
struct L1Sums {
  Real of[kBackward ? 2 : 1] = {};  // Σ|x|, then Σ(dy · x) · boost()

  L1Sums() = default;

  template <class Narrower>
  __device__ explicit L1Sums(L1Sums<Narrower, kBackward> other) {
    UNROLL for (int i = 0; i <= kBackward; ++i) of[i] = other.of[i];
  }

  __device__ float boost() const { return boost_for(of[0]); }

  __device__ L1Sums operator+(L1Sums other) const {
    L1Sums total;
    total.of[0] = of[0] + other.of[0];
    if constexpr (kBackward) {
      const auto rescaled = [&](L1Sums part) {
        return part.of[1] * (total.boost() * ptx::reciprocal(part.boost()));
      };
      total.of[1] = rescaled(*this) + rescaled(other);
    }
    return total;
  }
};

template <class T, bool kBackward>
struct L1 : Policy {
  using Inputs = Either<kBackward, List<T, T>, List<T>>;
  using Outputs = List<T>;
  enum { kX, kDy };

  struct Scalars {
    float weight, eps;
  };

  using State = L1Sums<float, kBackward>;
  using Total = L1Sums<double, kBackward>;  // a billion elements near 1e30 overflow a float
  static constexpr float kPadding = 0.0f;

  // 1 / m is boost · inverse.
  struct alignas(16) Factor {
    float boost, inverse, pull;
  };

  __device__ static void add(State& state, auto each, const auto&) {
    State batch;
    each([&](auto in) { batch.of[0] += fabsf(in[kX]); });
    if constexpr (kBackward) {
      const float boost = batch.boost();
      each([&](auto in) { batch.of[1] += in[kDy] * (in[kX] * boost); });
    }
    state = state + batch;
  }

  __device__ static Factor finish(auto sums, const auto& line) {
    const auto [weight, eps] = line.scalars;
    const float boost = boost_for(fmaxf(sums.of[0], eps));
    const float norm = float(sums.of[0] * boost) * weight;
    const bool clamped = norm < eps * boost;  // false for NaN, which so reaches the output
    const float inverse = ptx::reciprocal(clamped ? eps * boost : norm);
    return {boost, inverse, clamped ? 0.0f : float(sums.of[kBackward]) * inverse * weight};
  }

  __device__ static Floats<1> apply(Factor factor, auto in, const auto&) {
    if constexpr (kBackward) {
      const float sign = in[kX] == 0.0f ? 0.0f : copysignf(1.0f, in[kX]);
      return {fmaf(-sign, factor.pull, in[kDy]) * factor.inverse * factor.boost};
    } else {
      return {in[kX] * factor.boost * factor.inverse};
    }
  }
};
