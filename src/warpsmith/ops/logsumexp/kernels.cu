// y  = log Σ exp(x)
// dx = dy · exp(x - y), and zero where y is -inf
//
// A large maximum rounds the logarithm of the sum away: y of four times 3e8 is 3e8. So training
// also keeps what y lost, its residual, and dx is dy · exp(-residual) · exp(x - y).
#include "../device/exp_sum.cuh"
#include "../reduction/reduction.cuh"

template <class T, class Y, bool kResidual>
struct LogSumExp : Policy {
  using Inputs = List<T>;
  using Results = Either<kResidual, List<Y, float>, List<Y>>;
  using State = ExpSum;
  using Factor = Floats<2>;
  static constexpr float kPadding = -kInfinity;

  __device__ static void add(ExpSum& state, auto each, const auto&) { state.add(each); }

  __device__ static Factor finish(ExpSum state, const auto&) {
    const float y = state.log();
    return {y, fabsf(y) < kInfinity ? fmaf(ptx::log2(state.sum), kLn2, state.top - y) : 0.0f};
  }
};

// y and dy are float32 whatever x is: a y rounded to 16 bits would be a few percent off in exp.
template <class T>
struct LogSumExpBackward : Policy {
  using Inputs = List<T>;
  using Outputs = List<T>;
  using Lookups = List<float, float, float>;
  enum { kX, kDx, kDy, kY, kResidual };

  // Below this the residual is under 1e-6, and short lines are better off not reading it.
  static constexpr float kLargeY = 32.0f;

  struct Factor {
    float y, dy;
  };

  __device__ static Factor factor(const auto& line) {
    const float y = read<kY>(line), dy = read<kDy>(line);
    if (__builtin_expect(fabsf(y) < kLargeY, 1)) return {y, dy};
    return y == -kInfinity ? Factor{} : Factor{y, dy * fast_exp(-read<kResidual>(line))};
  }

  __device__ static Floats<1> apply(Factor factor, auto in, const auto&) {
    return {factor.dy * fast_exp(in[kX] - factor.y)};
  }
};
