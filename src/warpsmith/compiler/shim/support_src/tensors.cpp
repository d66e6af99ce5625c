// Tensors, and calls of operators.
#include <ATen/core/dispatch/Dispatcher.h>

#include "values.h"

namespace warpsmith::abi {

// The shim headers spell these numbers out.
static_assert(int(at::kFloat) == 6 && int(at::kBool) == 11 && int(at::kBFloat16) == 15 &&
              int(at::kUInt64) == 29 && int(at::kCUDA) == 1 &&
              int(at::MemoryFormat::ChannelsLast3d) == 3);

Stack::Stack() : values(new Values) {}
Stack::~Stack() { delete values; }

void Stack::put(bool x) { values->items.emplace_back(x); }
void Stack::put(int64_t x) { values->items.emplace_back(x); }
void Stack::put(double x) { values->items.emplace_back(x); }
void Stack::put(Device x) { values->items.emplace_back(real(x)); }
void Stack::put(const Scalar& x) { values->items.emplace_back(real(x)); }
void Stack::put(const Tensor& x) { values->items.emplace_back(real(x)); }
void Stack::put(Span<char> x) { values->items.emplace_back(std::string(x.data, x.size)); }

void Stack::get(bool& x) { x = values->take().toBool(); }
void Stack::get(int64_t& x) { x = values->take().toInt(); }
void Stack::get(double& x) { x = values->take().toDouble(); }
void Stack::get(Device& x) { x = plain(values->take().toDevice()); }
void Stack::get(Scalar& x) { x = plain(values->take().toScalar()); }
void Stack::get(Tensor& x) { real(x) = std::move(values->take()).toTensor(); }
void Stack::get(Span<char>& x) {
  const std::string& text = values->take().toStringRef();
  x = {text.data(), text.size()};
}

namespace {

// Rebuilds an argument of a schema's type from its flat form.
c10::IValue gather(const c10::Type& type, Stack::Values& flat) {
  if (const auto* optional = type.castRaw<c10::OptionalType>()) {
    return flat.take().toBool() ? gather(*optional->getElementType(), flat) : c10::IValue();
  }
  if (const auto* list = type.castRaw<c10::ListType>()) {
    c10::impl::GenericList items(list->getElementType());
    const int64_t count = flat.take().toInt();
    items.reserve(count);
    for (int64_t i = 0; i < count; ++i) items.push_back(gather(*list->getElementType(), flat));
    return items;
  }
  return std::move(flat.take());
}

template <class Visitor>
auto visit_dtype(int dtype, Visitor visitor) {
  switch (at::ScalarType(dtype)) {
#define CASE(type, name) \
  case at::k##name:      \
    return visitor(type{});
    AT_FORALL_SCALAR_TYPES(CASE)
    CASE(bool, Bool)
    CASE(at::Half, Half)
    CASE(at::BFloat16, BFloat16)
    CASE(uint16_t, UInt16)
    CASE(uint32_t, UInt32)
    CASE(uint64_t, UInt64)
#undef CASE
    default:
      TORCH_INTERNAL_ASSERT(false, "the shim headers have no such dtype: ", dtype);
  }
}

}  // namespace

struct Operator : c10::OperatorHandle {};

const Operator* find_operator(const char* name, const char* overload) {
  return new Operator{c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)};
}

void call(const Operator* op, Stack& arguments, Stack& results) {
  const auto& parameters = op->schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(parameters.size());
  for (const auto& parameter : parameters) {
    stack.push_back(gather(*parameter.type(), *arguments.values));
  }
  op->callBoxed(stack);
  auto& flat = results.values->items;
  for (auto& result : stack) {
    if (result.isList()) {
      const auto items = result.toListRef();
      flat.emplace_back(int64_t(items.size()));
      flat.append(items.begin(), items.end());
    } else {
      flat.push_back(std::move(result));
    }
  }
}

void construct(Tensor& x) { new (&x) at::Tensor(); }
void construct(Tensor& x, const Tensor& from) { new (&x) at::Tensor(real(from)); }
void destroy(Tensor& x) { real(x).~Tensor(); }

int64_t property(const Tensor& tensor, Property property) {
  const at::Tensor& x = real(tensor);
  switch (property) {
    case Property::Defined:
      return x.defined();
    case Property::DeviceIndex:
      return x.get_device();
    case Property::Dim:
      return x.dim();
    case Property::Dtype:
      return int64_t(x.scalar_type());
    case Property::ElementSize:
      return x.element_size();
    case Property::IsCpu:
      return x.is_cpu();
    case Property::IsCuda:
      return x.is_cuda();
    case Property::IsFloatingPoint:
      return x.is_floating_point();
    case Property::Layout:
      return int64_t(x.layout());
    case Property::Nbytes:
      return x.nbytes();
    case Property::Numel:
      return x.numel();
    case Property::RequiresGrad:
      return x.requires_grad();
    case Property::StorageOffset:
      return x.storage_offset();
    case Property::SuggestedFormat:
      return int64_t(x.suggest_memory_format());
  }
  __builtin_unreachable();
}

Device device(const Tensor& x) { return plain(real(x).device()); }
Span<int64_t> sizes(const Tensor& x) { return {real(x).sizes().data(), real(x).sizes().size()}; }
Span<int64_t> strides(const Tensor& x) {
  return {real(x).strides().data(), real(x).strides().size()};
}
int64_t size(const Tensor& x, int64_t dim) { return real(x).size(dim); }
int64_t stride(const Tensor& x, int64_t dim) { return real(x).stride(dim); }

bool is_contiguous(const Tensor& x, int format) {
  return real(x).is_contiguous(at::MemoryFormat(format));
}

void contiguous(const Tensor& x, int format, Tensor& result) {
  real(result) = real(x).contiguous(at::MemoryFormat(format));
}

void* data(const Tensor& x, bool writable) {
  return writable ? real(x).data_ptr() : const_cast<void*>(real(x).const_data_ptr());
}

void* data(const Tensor& x, bool writable, int dtype) {
  return visit_dtype(dtype, [&](auto zero) -> void* {
    using T = decltype(zero);
    return writable ? real(x).data_ptr<T>() : const_cast<T*>(real(x).const_data_ptr<T>());
  });
}

void convert(const Scalar& x, int dtype, void* result) {
  visit_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    *static_cast<T*>(result) = real(x).to<T>();
  });
}

Device parse_device(const char* name) { return plain(c10::Device(name)); }
const char* dtype_name(int dtype) { return c10::toString(at::ScalarType(dtype)); }

}  // namespace warpsmith::abi
