// y  = x / m, where m = max(weight · Σ|x|, eps)
// dx = (dy - sign(x) · weight · Σ(dy · x) / m) / m, without the second term where eps is the larger
#include "../core/lines.cuh"

template <class Real, int N>
struct Sums {
  Real of[N] = {};

  Sums() = default;

  template <class Narrower>
  __device__ explicit Sums(Sums<Narrower, N> other) {
    UNROLL for (int i = 0; i < N; ++i) of[i] = other.of[i];
  }

  __device__ Sums operator+(Sums other) const {
    UNROLL for (int i = 0; i < N; ++i) other.of[i] += of[i];
    return other;
  }
};

template <class Element, bool kBackward>
struct L1 {
  using T = Element;
  using Grad = Element;
  using Line = void;
  static constexpr float kPadding = 0.0f;
  static constexpr bool kReadsGrad = kBackward;

  static constexpr int kSums = kBackward ? 2 : 1;  // Σ|x|, then Σ(dy · x)
  using State = Sums<float, kSums>;
  using Total = Sums<double, kSums>;  // a billion elements near 1e30 overflow a float

  // 1 / m is boost · inverse. On its own it overflows where the inputs are subnormal.
  struct alignas(kResultBytes) Factor {
    float boost, inverse, pull;
  };

  template <int N, class X, class Dy>
  __device__ static void add(State& state, X x, Dy dy) {
    State batch;
    UNROLL for (int i = 0; i < N; ++i) {
      batch.of[0] += fabsf(x(i));
      if constexpr (kBackward) batch.of[1] += dy(i) * x(i);
    }
    state = state + batch;
  }

  template <class Real>
  __device__ static Factor result(Sums<Real, kSums> sums, Scalars scalars) {
    const float size = fmaxf(sums.of[0], scalars.eps);
    const float boost = size < 0x1p-60f ? 0x1p64f : size > 0x1p60f ? 0x1p-64f : 1.0f;
    const float norm = float(sums.of[0] * boost) * scalars.weight;
    const bool clamped = norm < scalars.eps * boost;  // false for NaN, which so reaches the output
    const float inverse = ptx::reciprocal(clamped ? scalars.eps * boost : norm);
    const float pull = float(sums.of[kSums - 1] * boost) * inverse * scalars.weight;
    return {boost, inverse, clamped ? 0.0f : pull};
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
