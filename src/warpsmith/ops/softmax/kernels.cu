// softmax       y = exp(x - top) / sum       dx = y · (dy - Σ y · dy)
// log_softmax   y = (x - top) - log(sum)     dx = dy - exp(y) · Σ dy
//
// top and the sum's logarithm are never added: a large top would round the logarithm away.
#include "../device/exp_sum.cuh"
#include "../reduction/reduction.cuh"

template <class X, class Y, bool kLog>
struct Softmax : Policy {
  using Inputs = List<X>;
  using Outputs = List<Y>;
  using State = ExpSum;
  static constexpr float kPadding = -kInfinity;

  struct Factor {
    float top, norm;  // log(sum), or 1 / sum
  };

  __device__ static void add(ExpSum& state, auto each, const auto&) { state.add(each); }

  __device__ static Factor finish(ExpSum state, const auto&) {
    const float sum = state.sum < kInfinity ? state.sum : kNaN;  // as PyTorch's inf - inf is
    return {state.top, kLog ? logf(sum) : ptx::reciprocal(sum)};
  }

  __device__ static Floats<1> apply(Factor factor, auto x, const auto&) {
    const float shifted = x - factor.top;
    return {kLog ? shifted - factor.norm : fast_exp(shifted) * factor.norm};
  }
};

template <class X, class Y, bool kLog>
struct SoftmaxBackward : Policy {
  using Inputs = List<Y, Y>;
  using Outputs = List<X>;
  enum { kY, kDy };

  using State = float;
  using Factor = float;
  static constexpr float kPadding = 0.0f;

  __device__ static void add(float& sum, auto each, const auto&) {
    float batch = 0.0f;
    each([&](auto in) { batch += kLog ? in[kDy] : in[kY] * in[kDy]; });
    sum += batch;
  }

  __device__ static float finish(float sum, const auto&) { return sum; }

  __device__ static Floats<1> apply(float sum, auto in, const auto&) {
    return {kLog ? fmaf(-sum, fast_exp(in[kY]), in[kDy]) : in[kY] * (in[kDy] - sum)};
  }
};
