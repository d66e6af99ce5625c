// The contract between an operator and the reduction kernels.
//
// A line is the run of elements that one reduction covers. It is a row if it follows the tensor's
// densest axis and a column if not.
//
// An operator `Op` gives the types T, Grad and Line, and what its kernels ask for:
//
//   kPadding, kReadsGrad           an x that changes no state; whether grad is read beside x
//   State, Total, add<N>           a running reduction with `+`, and a wider one for `merge`
//   result(state, scalars)         what is kept of a line, in results(tensors)
//   Factor                         what `apply` needs: `result`, or factor(tensors, line, grad)
//   apply(factor, x, grad)         one element of the output
//
// Plans make room for a State of 8 bytes, or of the operator's `state_bytes`, and for a Total or a
// result of 16. Where `factor` reads an earlier launch's result it must not use __ldg: see
// ptx::await_prior_grid.
#pragma once

#include "../device/numbers.cuh"

// Strides or offsets, in elements, for each tensor. `line` has one element for each line.
struct Places {
  i64 x, grad, out, line;

  __device__ Places moved(const Places& stride, i64 steps) const {
    return {x + steps * stride.x, grad + steps * stride.grad, out + steps * stride.out,
            line + steps * stride.line};
  }
};

struct Axis {
  i64 size;
  Places stride;
};

struct Scalars {
  float weight, eps;
};

template <class Op>
struct LineTensors {
  char* workspace;
  const typename Op::T* x;
  const typename Op::Grad* grad;
  typename Op::T* out;
  typename Op::Line* line;
};
