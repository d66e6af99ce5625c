// A fifth operator, as the guide has one written: its padding is not zero, and its state is wide.
#include "../../src/warpsmith/ops/device/exp_sum.cuh"
#include "../../src/warpsmith/ops/reduction/reduction.cuh"

template <class Element>
struct Softmax {
  using T = Element;
  using Grad = Element;
  using Line = void;
  using State = ExpSum;
  using Total = ExpSum;
  using Factor = float;
  static constexpr float kPadding = -kInfinity;
  static constexpr bool kReadsGrad = false;

  template <int N, class X, class Dy>
  __device__ static void add(ExpSum& state, X x, Dy) {
    state.add<N>(x);
  }

  __device__ static float result(ExpSum state, Scalars) { return state.log(); }

  __device__ static float* results(const LineTensors<Softmax>& tensors) {
    return reinterpret_cast<float*>(tensors.workspace);
  }

  __device__ static float factor(const LineTensors<Softmax>& tensors, i64 line, i64) {
    return results(tensors)[line];
  }

  __device__ static float apply(float log_sum, float x, float) { return fast_exp(x - log_sum); }
};
