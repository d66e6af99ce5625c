// What kernels leave of a line: its results for the caller, and in the workspace what later
// launches need. That has a factor for each line if the policy has outputs, and then the states of
// split lines.
#pragma once

#include "policy.cuh"

template <class Op>
struct alignas(16) FactorSlot {
  static_assert(!kOutputs<Op> || sizeof(typename Op::Factor) <= FACTOR_BYTES,
                "Op::Factor is larger than the plan's factor_bytes");
  typename Op::Factor factor;
};

template <class Op>
__device__ typename Op::Factor& stored_factor(const Line<Op>& line) {
  return reinterpret_cast<FactorSlot<Op>*>(line.tensors.workspace)[line.number].factor;
}

template <class Op>
__device__ typename Op::State* partial_states(const LineTensors<Op>& tensors, i64 lines) {
  char* const start = tensors.workspace + (kOutputs<Op> ? lines * FACTOR_BYTES : 0);
  return reinterpret_cast<typename Op::State*>(start);
}

// For a kernel that only applies. An earlier launch's factor is read with a plain load: see
// ptx::await_prior_grid.
template <class Op>
__device__ typename Op::Factor factor_of(const Line<Op>& line) {
  if constexpr (kSame<typename Op::State, void>) {
    return Op::factor(line);
  } else {
    return stored_factor(line);
  }
}

template <int K, class Op, int kLines>
__device__ void write_result(const Line<Op>& first, const typename Op::Factor (&factors)[kLines],
                             const Places<Op>& step) {
  constexpr int kOperand = kInputs<Op> + kOutputs<Op> + K;
  using T = Nth<K, typename Op::Results>;
  struct alignas(kLines * sizeof(T)) Run {
    T at[kLines];
  } run;
  UNROLL for (int i = 0; i < kLines; ++i) run.at[i] = from_float<T>(Op::results(factors[i])[K]);
  T* const to = start_of<kOperand>(first);
  if (kLines > 1 && step[kOperand] == 1 && elements_to(to) % kLines == 0) {
    *reinterpret_cast<Run*>(to) = run;
  } else {
    UNROLL for (int i = 0; i < kLines; ++i) to[i * step[kOperand]] = run.at[i];
  }
}

// For kLines lines that lie `step` apart.
template <class Op, int kLines>
__device__ void write_results(const Line<Op>& first, const typename Op::Factor (&factors)[kLines],
                              const Places<Op>& step = {}) {
  for_each<Op::Results::kSize>([&]<int K>(Int<K>) { write_result<K>(first, factors, step); });
}

// For a kernel that only reduces.
template <class Op, class Sum>
__device__ void conclude(const Line<Op>& line, Sum sum) {
  const typename Op::Factor factor[] = {Op::finish(sum, line)};
  if constexpr (kOutputs<Op>) stored_factor(line) = factor[0];
  write_results(line, factor);
}
