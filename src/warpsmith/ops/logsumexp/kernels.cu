// y  = log Σ exp(x)
// dx = dy · exp(x - y), and zero where y is -inf
#include "../device/exp_sum.cuh"
#include "../reduction/reduction.cuh"

template <class Element, class Result>
struct LogSumExp {
  using T = Element;
  using Grad = void;
  using Line = Result;
  using State = ExpSum;
  using Total = ExpSum;
  using Factor = Result;
  static constexpr float kPadding = -kInfinity;
  static constexpr bool kReadsGrad = false;

  template <int N, class X, class Dy>
  __device__ static void add(ExpSum& state, X x, Dy) {
    state.add<N>(x);
  }

  __device__ static Result result(ExpSum state, Scalars) { return from_float<Result>(state.log()); }

  __device__ static Result* results(const LineTensors<LogSumExp>& tensors) { return tensors.line; }
};

// y and dy are float32 whatever x is: a y rounded to 16 bits would be a few percent off in exp.
template <class Element>
struct LogSumExpBackward {
  using T = Element;
  using Grad = float;
  using Line = const float;
  using State = ExpSum;
  static constexpr float kPadding = 0.0f;
  static constexpr bool kReadsGrad = false;

  struct Factor {
    float y, dy;
  };

  __device__ static Factor factor(const LineTensors<LogSumExpBackward>& tensors, i64 line,
                                  i64 grad) {
    const float y = __ldg(tensors.line + line), dy = __ldg(tensors.grad + grad);
    return y == -kInfinity ? Factor{0.0f, 0.0f} : Factor{y, dy};
  }

  __device__ static float apply(Factor factor, float x, float) {
    return factor.dy * fast_exp(x - factor.y);
  }
};
