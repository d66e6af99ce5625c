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

template <class Element, bool kBackward>
struct L1 {
  using T = Element;
  using Grad = Element;
  using Line = void;
  using State = L1Sums<float, kBackward>;
  using Total = L1Sums<double, kBackward>;  // a billion elements near 1e30 overflow a float
  static constexpr float kPadding = 0.0f;
  static constexpr bool kReadsGrad = kBackward;

  // 1 / m is boost · inverse.
  struct alignas(kResultBytes) Factor {
    float boost, inverse, pull;
  };

  template <int N, class X, class Dy>
  __device__ static void add(State& state, X x, Dy dy) {
    State batch;
    UNROLL for (int i = 0; i < N; ++i) batch.of[0] += fabsf(x(i));
    if constexpr (kBackward) {
      const float boost = batch.boost();
      UNROLL for (int i = 0; i < N; ++i) batch.of[1] += dy(i) * (x(i) * boost);
    }
    state = state + batch;
  }

  template <class Real>
  __device__ static Factor result(L1Sums<Real, kBackward> sums, Scalars scalars) {
    const float boost = boost_for(fmaxf(sums.of[0], scalars.eps));
    const float norm = float(sums.of[0] * boost) * scalars.weight;
    const bool clamped = norm < scalars.eps * boost;  // false for NaN, which so reaches the output
    const float inverse = ptx::reciprocal(clamped ? scalars.eps * boost : norm);
    return {boost, inverse, clamped ? 0.0f : float(sums.of[kBackward]) * inverse * scalars.weight};
  }

  __device__ static Factor* results(const LineTensors<L1>& tensors) {
    return reinterpret_cast<Factor*>(tensors.workspace);
  }

  __device__ static Factor factor(const LineTensors<L1>& tensors, i64 line, i64) {
    return results(tensors)[line];
  }

  __device__ static float apply(Factor factor, float x, float dy) {
    if constexpr (!kBackward) return x * factor.boost * factor.inverse;
    const float sign = x == 0.0f ? 0.0f : copysignf(1.0f, x);
    return fmaf(-sign, factor.pull, dy) * factor.inverse * factor.boost;
  }
};
