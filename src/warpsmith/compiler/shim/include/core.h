// The value types of c10: dtypes, devices, options, scalars and array views.
//
// Two rules hold for all the shim headers. What they offer behaves as in PyTorch, or is left out:
// a solution that needs it then takes the stock build. And they offer no more than PyTorch does,
// or a solution would build here and nowhere else.
#pragma once

// Not <cmath>: as under PyTorch's headers, `abs(0.5)` must find the overload for doubles.
#include <math.h>
#include <stdlib.h>

#include <cassert>
#include <climits>
#include <cstdio>
#include <cstring>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <c10/macros/Macros.h>

#include "abi.h"

// These are slow to parse, so the build asks for them only if the solution's words suggest it.
#ifdef WARPSMITH_FULL_STD
#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>
#endif
#ifdef WARPSMITH_TORCH_HALF
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#endif
#ifdef __CUDACC__
#include <cfloat>  // PyTorch's headers bring it by way of Thrust.
#ifdef WARPSMITH_CUDA_HALF
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif
#endif

// The C++ type, the name and the number of each dtype that a fast build can read.
#define WARPSMITH_DTYPES(_)      \
  _(uint8_t, Byte, 0)            \
  _(int8_t, Char, 1)             \
  _(int16_t, Short, 2)           \
  _(int, Int, 3)                 \
  _(int64_t, Long, 4)            \
  _(c10::Half, Half, 5)          \
  _(float, Float, 6)             \
  _(double, Double, 7)           \
  _(bool, Bool, 11)              \
  _(c10::BFloat16, BFloat16, 15) \
  _(uint16_t, UInt16, 27)        \
  _(uint32_t, UInt32, 28)        \
  _(uint64_t, UInt64, 29)

namespace c10 {

struct Half;
struct BFloat16;
using std::nullopt;
using std::optional;

#define WARPSMITH_DEFINE(type, name, number) name = number,
enum class ScalarType : int8_t { WARPSMITH_DTYPES(WARPSMITH_DEFINE) };
#undef WARPSMITH_DEFINE
#define WARPSMITH_DEFINE(type, name, number) constexpr ScalarType k##name = ScalarType::name;
WARPSMITH_DTYPES(WARPSMITH_DEFINE)
#undef WARPSMITH_DEFINE

inline const char* toString(ScalarType type) { return warpsmith::abi::dtype_name(int(type)); }

enum class Layout : int8_t { Strided };
constexpr Layout kStrided = Layout::Strided;
enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class DeviceType : int8_t { CPU, CUDA };
constexpr DeviceType kCPU = DeviceType::CPU;
constexpr DeviceType kCUDA = DeviceType::CUDA;
using DeviceIndex = int8_t;

}  // namespace c10

namespace warpsmith::shim {

// Left undefined for other types, so that the linker refuses them, as it does in a stock build.
template <class T>
c10::ScalarType dtype_of();

template <c10::ScalarType>
struct TypeOf;

#define WARPSMITH_DEFINE(cpp_type, name, number) \
  template <>                                    \
  inline c10::ScalarType dtype_of<cpp_type>() {  \
    return c10::k##name;                         \
  }                                              \
  template <>                                    \
  struct TypeOf<c10::k##name> {                  \
    using type = cpp_type;                       \
  };
WARPSMITH_DTYPES(WARPSMITH_DEFINE)
#undef WARPSMITH_DEFINE

// A string argument, without <string_view>.
struct Chars : abi::Span<char> {
  Chars(const char* text) : Span{text, strlen(text)} {}
  template <class String, class = decltype(&String::c_str)>
  Chars(const String& text) : Span{text.data(), text.size()} {}
};

}  // namespace warpsmith::shim

#include "errors.h"

namespace caffe2 {

class TypeMeta {
 public:
  explicit TypeMeta(c10::ScalarType type) : type_(type) {}
  c10::ScalarType toScalarType() const { return type_; }
  friend bool operator==(TypeMeta a, TypeMeta b) { return a.type_ == b.type_; }
  friend bool operator!=(TypeMeta a, TypeMeta b) { return a.type_ != b.type_; }
  friend bool operator==(TypeMeta a, c10::ScalarType b) { return a.type_ == b; }
  friend bool operator!=(TypeMeta a, c10::ScalarType b) { return a.type_ != b; }
  friend bool operator==(c10::ScalarType a, TypeMeta b) { return a == b.type_; }
  friend bool operator!=(c10::ScalarType a, TypeMeta b) { return a != b.type_; }

 private:
  c10::ScalarType type_;
};

}  // namespace caffe2

namespace c10 {

struct Device {
  Device(DeviceType type, DeviceIndex index = -1) : raw_{int8_t(type), index} {}
  Device(const char* name) : raw_(warpsmith::abi::parse_device(name)) {}
  explicit Device(warpsmith::abi::Device raw) : raw_(raw) {}
  DeviceType type() const { return DeviceType(raw_.type); }
  DeviceIndex index() const { return raw_.index; }
  bool has_index() const { return raw_.index != -1; }
  bool is_cpu() const { return type() == kCPU; }
  bool is_cuda() const { return type() == kCUDA; }
  bool operator==(const Device& other) const {
    return type() == other.type() && index() == other.index();
  }
  bool operator!=(const Device& other) const { return !(*this == other); }

  warpsmith::abi::Device raw_;
};

class Scalar {
 public:
  Scalar() : Scalar(0) {}
  Scalar(bool value) : raw_{warpsmith::abi::Scalar::Bool, value, 0, 0} {}
#define WARPSMITH_DEFINE(type) \
  Scalar(type value) : raw_{warpsmith::abi::Scalar::Int, int64_t(value), 0, 0} {}
  WARPSMITH_DEFINE(int)
  WARPSMITH_DEFINE(unsigned)
  WARPSMITH_DEFINE(long)
  WARPSMITH_DEFINE(unsigned long)
  WARPSMITH_DEFINE(long long)
#undef WARPSMITH_DEFINE
  Scalar(double value) : raw_{warpsmith::abi::Scalar::Float, 0, value, 0} {}

  template <class T>
  T to() const {
    T result;
    warpsmith::abi::convert(raw_, int(warpsmith::shim::dtype_of<T>()), &result);
    return result;
  }
  bool toBool() const { return to<bool>(); }
  int toInt() const { return to<int>(); }
  int64_t toLong() const { return to<int64_t>(); }
  float toFloat() const { return to<float>(); }
  double toDouble() const { return to<double>(); }

  warpsmith::abi::Scalar raw_;
};

template <class T>
class ArrayRef {
 public:
  using value_type = T;

  constexpr ArrayRef() : data_(nullptr), size_(0) {}
  constexpr ArrayRef(const T& item) : data_(&item), size_(1) {}
  constexpr ArrayRef(const T* data, size_t size) : data_(data), size_(size) {}
  constexpr ArrayRef(const T* begin, const T* end) : data_(begin), size_(end - begin) {}
  constexpr ArrayRef(const std::initializer_list<T>& items)
      : ArrayRef(items.begin(), items.size()) {}
  template <class Allocator>
  ArrayRef(const std::vector<T, Allocator>& items) : data_(items.data()), size_(items.size()) {}
  template <size_t N>
  constexpr ArrayRef(const T (&items)[N]) : data_(items), size_(N) {}

  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  constexpr const T* data() const { return data_; }
  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T& operator[](size_t index) const { return data_[index]; }
  const T& front() const {
    TORCH_CHECK(size_, "ArrayRef: attempted to access front() of empty list");
    return data_[0];
  }
  const T& back() const {
    TORCH_CHECK(size_, "ArrayRef: attempted to access back() of empty list");
    return data_[size_ - 1];
  }
  ArrayRef slice(size_t start, size_t count) const {
    TORCH_CHECK(start + count <= size_, "ArrayRef: invalid slice, N = ", start, "; M = ", count,
                "; size = ", size_);
    return {data_ + start, count};
  }
  ArrayRef slice(size_t start) const {
    TORCH_CHECK(start <= size_, "ArrayRef: invalid slice, N = ", start, "; size = ", size_);
    return slice(start, size_ - start);
  }
  std::vector<T> vec() const { return std::vector<T>(begin(), end()); }
  bool equals(ArrayRef other) const {
    bool same = size_ == other.size_;
    for (size_t i = 0; same && i < size_; ++i) same = data_[i] == other[i];
    return same;
  }

 private:
  const T* data_;
  size_t size_;
};

#define WARPSMITH_DEFINE(A, B)       \
  template <class T>                 \
  bool operator==(A a, B b) {        \
    return ArrayRef<T>(a).equals(b); \
  }                                  \
  template <class T>                 \
  bool operator!=(A a, B b) {        \
    return !(a == b);                \
  }
WARPSMITH_DEFINE(ArrayRef<T>, ArrayRef<T>)
WARPSMITH_DEFINE(ArrayRef<T>, const std::vector<T>&)
WARPSMITH_DEFINE(const std::vector<T>&, ArrayRef<T>)
#undef WARPSMITH_DEFINE

using IntArrayRef = ArrayRef<int64_t>;

// As in PyTorch, `{}` is no list at all, and not an empty one.
struct OptionalIntArrayRef {
  OptionalIntArrayRef() = default;
  OptionalIntArrayRef(std::nullopt_t) {}
  OptionalIntArrayRef(IntArrayRef items) : items_(items), given_(true) {}
  OptionalIntArrayRef(const int64_t& item) : items_(item), given_(true) {}
  OptionalIntArrayRef(const std::initializer_list<int64_t>& items) : items_(items), given_(true) {}
  OptionalIntArrayRef(const std::vector<int64_t>& items) : items_(items), given_(true) {}

  IntArrayRef items_;
  bool given_ = false;
};

struct TensorOptions {
  TensorOptions() = default;
  TensorOptions(ScalarType dtype) : dtype_(dtype) {}
  TensorOptions(caffe2::TypeMeta dtype) : dtype_(dtype.toScalarType()) {}
  TensorOptions(Device device) : device_(device) {}
  TensorOptions(DeviceType type) : device_(Device(type)) {}
  TensorOptions(Layout layout) : layout_(layout) {}
  TensorOptions(MemoryFormat format) : memory_format_(format) {}

  TensorOptions dtype(ScalarType dtype) const { return with(&TensorOptions::dtype_, dtype); }
  TensorOptions dtype(caffe2::TypeMeta meta) const { return dtype(meta.toScalarType()); }
  TensorOptions device(Device device) const { return with(&TensorOptions::device_, device); }
  TensorOptions device(DeviceType type, DeviceIndex index) const {
    return device(Device(type, index));
  }
  TensorOptions layout(Layout layout) const { return with(&TensorOptions::layout_, layout); }
  TensorOptions pinned_memory(bool pin) const { return with(&TensorOptions::pin_memory_, pin); }

  TensorOptions memory_format(MemoryFormat format) const {
    return with(&TensorOptions::memory_format_, format);
  }

  std::optional<MemoryFormat> format_or_(std::optional<MemoryFormat> argument) const {
    TORCH_CHECK(!(memory_format_ && argument),
                "Cannot set memory_format both in TensorOptions and explicit argument; please "
                "delete the redundant setter.");
    return argument ? argument : memory_format_;
  }

  // Named as in the operators' schemas.
  std::optional<ScalarType> dtype_;
  std::optional<Layout> layout_;
  std::optional<Device> device_;
  std::optional<bool> pin_memory_;
  std::optional<MemoryFormat> memory_format_;

 private:
  template <class T>
  TensorOptions with(std::optional<T> TensorOptions::* field, T value) const {
    TensorOptions options = *this;
    options.*field = value;
    return options;
  }
};

inline TensorOptions dtype(ScalarType dtype) { return dtype; }
inline TensorOptions dtype(caffe2::TypeMeta dtype) { return dtype; }
inline TensorOptions device(Device device) { return device; }

}  // namespace c10

namespace at {
using namespace c10;
namespace Reduction {
enum Reduction { None, Mean, Sum };
}
}  // namespace at

namespace torch {
using namespace at;
using Dtype = at::ScalarType;
constexpr auto kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr auto kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong;
constexpr auto kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr auto kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
}  // namespace torch

namespace warpsmith::shim {

template <>
struct Print<c10::ScalarType> {
  static void to(abi::Message& out, c10::ScalarType x) { out.add(abi::Enum::ScalarType, int(x)); }
};
template <>
struct Print<c10::DeviceType> {
  static void to(abi::Message& out, c10::DeviceType x) { out.add(abi::Enum::DeviceType, int(x)); }
};
template <>
struct Print<caffe2::TypeMeta> {
  static void to(abi::Message& out, caffe2::TypeMeta x) {
    out.add(abi::Enum::TypeMeta, int(x.toScalarType()));
  }
};
template <>
struct Print<c10::Device> {
  static void to(abi::Message& out, c10::Device x) { out.add(x.raw_); }
};
template <>
struct Print<c10::IntArrayRef> {
  static void to(abi::Message& out, c10::IntArrayRef x) {
    out.add(abi::Span<int64_t>{x.data(), x.size()});
  }
};

}  // namespace warpsmith::shim

namespace c10 {
WARPSMITH_STREAMABLE(ScalarType)
WARPSMITH_STREAMABLE(Device)
WARPSMITH_STREAMABLE(IntArrayRef)
}  // namespace c10
