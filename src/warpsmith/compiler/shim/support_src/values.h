// The support library's side of the types in abi.h.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "../include/abi.h"

namespace warpsmith::abi {

struct Stack::Values {
  c10::IValue& take() { return items[next++]; }

  c10::SmallVector<c10::IValue, 16> items;
  size_t next = 0;
};

static_assert(sizeof(Tensor) == sizeof(at::Tensor) && alignof(Tensor) == alignof(at::Tensor));

inline at::Tensor& real(Tensor& x) { return *std::launder(reinterpret_cast<at::Tensor*>(&x)); }
inline const at::Tensor& real(const Tensor& x) { return real(const_cast<Tensor&>(x)); }
inline c10::Device real(Device x) { return {c10::DeviceType(x.type), x.index}; }
inline Device plain(c10::Device x) { return {int8_t(x.type()), x.index()}; }

inline c10::Scalar real(const Scalar& x) {
  if (x.kind == Scalar::Bool) return bool(x.integer);
  if (x.kind == Scalar::Int) return x.integer;
  if (x.kind == Scalar::Float) return x.real;
  return c10::complex<double>(x.real, x.imaginary);
}

inline Scalar plain(const c10::Scalar& x) {
  if (x.isBoolean()) return {Scalar::Bool, x.toBool(), 0, 0};
  if (x.isIntegral(false)) return {Scalar::Int, x.toLong(), 0, 0};
  const auto value = x.toComplexDouble();
  return {x.isComplex() ? Scalar::Complex : Scalar::Float, 0, value.real(), value.imag()};
}

}  // namespace warpsmith::abi
