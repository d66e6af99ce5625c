// at::Tensor, and the operators that the solution names. Stands in for <torch/types.h>.
//
// The build writes the two .inc files from the installed PyTorch's headers, so that each operator
// has that version's overloads and defaults.
#pragma once

#include "accessor.h"
#include "convert.h"
#include "dispatch.h"

namespace at {

class Tensor;
using TensorList = ArrayRef<Tensor>;

// What `Tensor::type` returns. Old solutions ask it `is_cuda()`.
struct DeprecatedTypeProperties {
  bool is_cuda() const { return is_cuda_; }
  ScalarType scalarType() const { return dtype_; }

  bool is_cuda_;
  ScalarType dtype_;
};

class Tensor {
  using Property = warpsmith::abi::Property;

 public:
  Tensor() { warpsmith::abi::construct(raw_); }
  Tensor(const Tensor& other) { warpsmith::abi::construct(raw_, other.raw_); }
  Tensor(Tensor&& other) noexcept : Tensor() { std::swap(raw_, other.raw_); }
  ~Tensor() { warpsmith::abi::destroy(raw_); }
  Tensor& operator=(Tensor other) & noexcept { return std::swap(raw_, other.raw_), *this; }
  // As in PyTorch, assigning to a temporary such as `x[0]` writes to its elements.
  Tensor& operator=(Tensor other) &&;
  Tensor& operator=(const Scalar& value) &&;

  bool defined() const { return get(Property::Defined); }
  int64_t dim() const { return get(Property::Dim); }
  int64_t ndimension() const { return dim(); }
  int64_t numel() const { return get(Property::Numel); }
  int64_t element_size() const { return get(Property::ElementSize); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return get(Property::Nbytes); }
  int64_t storage_offset() const { return get(Property::StorageOffset); }
  int64_t size(int64_t dim) const { return warpsmith::abi::size(raw_, dim); }
  int64_t stride(int64_t dim) const { return warpsmith::abi::stride(raw_, dim); }
  IntArrayRef sizes() const { return view_of(warpsmith::abi::sizes(raw_)); }
  IntArrayRef strides() const { return view_of(warpsmith::abi::strides(raw_)); }

  ScalarType scalar_type() const { return ScalarType(get(Property::Dtype)); }
  caffe2::TypeMeta dtype() const { return caffe2::TypeMeta(scalar_type()); }
  Layout layout() const { return Layout(get(Property::Layout)); }
  Device device() const { return Device(warpsmith::abi::device(raw_)); }
  DeviceIndex get_device() const { return DeviceIndex(get(Property::DeviceIndex)); }
  bool is_cpu() const { return get(Property::IsCpu); }
  bool is_cuda() const { return get(Property::IsCuda); }
  bool is_floating_point() const { return get(Property::IsFloatingPoint); }
  bool requires_grad() const { return get(Property::RequiresGrad); }
  DeprecatedTypeProperties type() const { return {is_cuda(), scalar_type()}; }
  TensorOptions options() const { return TensorOptions(dtype()).device(device()).layout(layout()); }

  MemoryFormat suggest_memory_format() const {
    return MemoryFormat(get(Property::SuggestedFormat));
  }
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const {
    return warpsmith::abi::is_contiguous(raw_, int(format));
  }
  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const {
    Tensor result;
    warpsmith::abi::contiguous(raw_, int(format), result.raw_);
    return result;
  }

  void* data_ptr() const { return mutable_data_ptr(); }
  void* mutable_data_ptr() const { return warpsmith::abi::data(raw_, true); }
  const void* const_data_ptr() const { return warpsmith::abi::data(raw_, false); }
  template <class T>
  T* data_ptr() const {
    return static_cast<T*>(warpsmith::abi::data(raw_, true, int(warpsmith::shim::dtype_of<T>())));
  }
  template <class T>
  const T* const_data_ptr() const {
    const auto type = warpsmith::shim::dtype_of<std::remove_const_t<T>>();
    return static_cast<T*>(warpsmith::abi::data(raw_, false, int(type)));
  }
  template <class T>
  T* mutable_data_ptr() const {
    return data_ptr<T>();
  }
  template <class T>
  T* data() const {
    return data_ptr<T>();
  }

  Scalar item() const;
  template <class T>
  T item() const {
    return item().to<T>();
  }

  template <class T, size_t N>
  TensorAccessor<T, N> accessor() const& {
    return access<TensorAccessor<T, N>, T>(N);
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor32<T, N, Traits> packed_accessor32() const& {
    TORCH_CHECK(numel() <= INT32_MAX,
                "numel needs to be smaller than int32_t max; otherwise, please use "
                "packed_accessor64");
    return access<PackedTensorAccessor32<T, N, Traits>, T>(N);
  }
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  PackedTensorAccessor64<T, N, Traits> packed_accessor64() const& {
    return access<PackedTensorAccessor64<T, N, Traits>, T>(N);
  }
  template <class T, size_t N>
  void accessor() && = delete;
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  void packed_accessor32() && = delete;
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
  void packed_accessor64() && = delete;

  Tensor toType(ScalarType type) const { return moved_to(options().dtype(type)); }
  Tensor cpu() const { return moved_to(options().device(kCPU)); }
  Tensor cuda() const { return moved_to(options().device(kCUDA)); }
  Tensor operator-() const;
  Tensor operator[](int64_t index) const;

#include <warpsmith_methods.inc>

  warpsmith::abi::Tensor raw_;

 private:
  int64_t get(Property property) const { return warpsmith::abi::property(raw_, property); }
  static IntArrayRef view_of(warpsmith::abi::Span<int64_t> span) { return {span.data, span.size}; }
  Tensor moved_to(const TensorOptions&) const;

  template <class Accessor, class T>
  Accessor access(int64_t dims) const {
    TORCH_CHECK(dim() == dims, "TensorAccessor expected ", dims, " dims but tensor has ", dim());
    if constexpr (std::is_const_v<T>) {
      return Accessor(const_data_ptr<T>(), sizes().data(), strides().data());
    } else {
      return Accessor(data_ptr<T>(), sizes().data(), strides().data());
    }
  }
};

inline std::optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? std::optional<Device>(tensor.device()) : std::nullopt;
}

}  // namespace at

namespace warpsmith::shim {

template <>
struct Convert<at::Tensor> : Described<abi::Kind::Tensor> {
  static void put(abi::Stack& stack, const at::Tensor& tensor) { stack.put(tensor.raw_); }
  static at::Tensor get(abi::Stack& stack) {
    at::Tensor tensor;
    stack.get(tensor.raw_);
    return tensor;
  }
};

template <>
struct Print<at::Tensor> {
  static void to(abi::Message& out, const at::Tensor& tensor) { out.add(tensor.raw_); }
};

inline void fill(const at::Tensor& tensor, const at::Scalar& value) {
  WARPSMITH_CALL(void, "aten::fill_", "Scalar", tensor, value);
}
inline void copy(const at::Tensor& to, const at::Tensor& from) {
  WARPSMITH_CALL(void, "aten::copy_", "", to, from, false);
}
// PyTorch computes `2 - x` and `2 / x` in place in a tensor of twos, so they keep x's dtype.
inline at::Tensor full_like(const at::Tensor& tensor, const at::Scalar& value) {
  const at::Tensor result = [&] {
    const std::optional<bool> none;
    WARPSMITH_CALL(at::Tensor, "aten::empty_like", "", tensor, none, none, none, none, none);
  }();
  return fill(result, value), result;
}

}  // namespace warpsmith::shim

namespace at {

WARPSMITH_STREAMABLE(Tensor)

inline Tensor& Tensor::operator=(Tensor other) && {
  return warpsmith::shim::copy(*this, other), *this;
}
inline Tensor& Tensor::operator=(const Scalar& value) && {
  return warpsmith::shim::fill(*this, value), *this;
}
inline Scalar Tensor::item() const { WARPSMITH_CALL(Scalar, "aten::item", "", *this); }
inline Tensor Tensor::operator-() const { WARPSMITH_CALL(Tensor, "aten::neg", "", *this); }
inline Tensor Tensor::operator[](int64_t index) const {
  WARPSMITH_CALL(Tensor, "aten::select", "int", *this, int64_t{0}, index);
}
inline Tensor Tensor::moved_to(const TensorOptions& to) const {
  WARPSMITH_CALL(Tensor, "aten::to", "dtype_layout", *this, to.dtype_, to.layout_, to.device_,
                 to.pin_memory_, false, false, std::optional<bool>());
}

#define WARPSMITH_BINARY(op, name, Other, ...)                          \
  inline Tensor operator op(const Tensor& x, const Other& y) {          \
    WARPSMITH_CALL(Tensor, "aten::" name, #Other, x, y, ##__VA_ARGS__); \
  }
#define WARPSMITH_IN_PLACE(op, name, Other, ...)                                     \
  inline Tensor& operator op(Tensor& x, const Other& y) {                            \
    [&] { WARPSMITH_CALL(void, "aten::" name "_", #Other, x, y, ##__VA_ARGS__); }(); \
    return x;                                                                        \
  }                                                                                  \
  inline Tensor& operator op(Tensor&& x, const Other& y) { return x op y; }
#define WARPSMITH_ARITHMETIC(op, name, ...)               \
  WARPSMITH_BINARY(op, name, Tensor, ##__VA_ARGS__)       \
  WARPSMITH_BINARY(op, name, Scalar, ##__VA_ARGS__)       \
  WARPSMITH_IN_PLACE(op## =, name, Tensor, ##__VA_ARGS__) \
  WARPSMITH_IN_PLACE(op## =, name, Scalar, ##__VA_ARGS__)
#define WARPSMITH_COMPARISON(op, name) \
  WARPSMITH_BINARY(op, name, Tensor)   \
  WARPSMITH_BINARY(op, name, Scalar)

WARPSMITH_ARITHMETIC(+, "add", Scalar(1))
WARPSMITH_ARITHMETIC(-, "sub", Scalar(1))
WARPSMITH_ARITHMETIC(*, "mul")
WARPSMITH_ARITHMETIC(/, "div")
WARPSMITH_COMPARISON(<, "lt")
WARPSMITH_COMPARISON(<=, "le")
WARPSMITH_COMPARISON(>, "gt")
WARPSMITH_COMPARISON(>=, "ge")
WARPSMITH_COMPARISON(==, "eq")
WARPSMITH_COMPARISON(!=, "ne")

inline Tensor operator+(const Scalar& x, const Tensor& y) { return y + x; }
inline Tensor operator*(const Scalar& x, const Tensor& y) { return y * x; }
inline Tensor operator-(const Scalar& x, const Tensor& y) {
  return warpsmith::shim::full_like(y, x) -= y;
}
inline Tensor operator/(const Scalar& x, const Tensor& y) {
  return warpsmith::shim::full_like(y, x) /= y;
}

}  // namespace at

#include <warpsmith_operators.inc>
