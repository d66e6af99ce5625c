// Stands in for <ATen/AccumulateType.h>: the type in which to sum values of a type.
#pragma once

#include "core.h"

namespace warpsmith::shim {

template <class T, bool on_gpu>
struct Accumulator : std::enable_if<std::is_integral_v<T>, int64_t> {};

#define WARPSMITH_DEFINE(T, OnGpu, OnCpu) \
  template <bool on_gpu>                  \
  struct Accumulator<T, on_gpu> : std::conditional<on_gpu, OnGpu, OnCpu> {};
WARPSMITH_DEFINE(bool, bool, bool)
WARPSMITH_DEFINE(c10::Half, float, float)
WARPSMITH_DEFINE(c10::BFloat16, float, float)
WARPSMITH_DEFINE(float, float, double)
WARPSMITH_DEFINE(double, double, double)
#undef WARPSMITH_DEFINE

}  // namespace warpsmith::shim

namespace at {
template <class T, bool on_gpu>
using acc_type = typename warpsmith::shim::Accumulator<T, on_gpu>::type;
}
