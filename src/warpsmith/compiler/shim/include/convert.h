// Puts C++ values on an abi::Stack and takes them off, for operators and bindings alike.
#pragma once

#include "core.h"

namespace warpsmith::shim {

// Each specialisation has `put` and, where values of the type can come back, `get`. Those that
// Python can pass also have `type`.
template <class T, class = void>
struct Convert;

template <abi::Kind kind, class... Items>
struct Described {
  static const abi::Type* type() {
    static const abi::Type* const items[] = {Convert<Items>::type()..., nullptr};
    static const abi::Type type{kind, {items, sizeof...(Items)}};
    return &type;
  }
};

template <class Raw>
Raw take(abi::Stack& stack) {
  Raw raw;
  stack.get(raw);
  return raw;
}

template <class T, class Raw>
struct Through {
  static void put(abi::Stack& stack, T value) { stack.put(Raw(value)); }
  static T get(abi::Stack& stack) { return T(take<Raw>(stack)); }
};

#define WARPSMITH_DEFINE(T, Raw, kind) \
  template <>                          \
  struct Convert<T> : Through<T, Raw>, Described<abi::Kind::kind> {};
WARPSMITH_DEFINE(bool, bool, Bool)
WARPSMITH_DEFINE(int8_t, int64_t, Int8)
WARPSMITH_DEFINE(uint8_t, int64_t, UInt8)
WARPSMITH_DEFINE(int16_t, int64_t, Int16)
WARPSMITH_DEFINE(uint16_t, int64_t, UInt16)
WARPSMITH_DEFINE(int, int64_t, Int32)
WARPSMITH_DEFINE(unsigned, int64_t, UInt32)
WARPSMITH_DEFINE(long, int64_t, Int64)
WARPSMITH_DEFINE(unsigned long, int64_t, UInt64)
WARPSMITH_DEFINE(long long, int64_t, Int64)
WARPSMITH_DEFINE(unsigned long long, int64_t, UInt64)
WARPSMITH_DEFINE(float, double, Float)
WARPSMITH_DEFINE(double, double, Double)
WARPSMITH_DEFINE(c10::ScalarType, int64_t, ScalarType)
#undef WARPSMITH_DEFINE

template <>
struct Convert<c10::Layout> : Through<c10::Layout, int64_t> {};
template <>
struct Convert<c10::MemoryFormat> : Through<c10::MemoryFormat, int64_t> {};

template <>
struct Convert<void> : Described<abi::Kind::None> {};

template <>
struct Convert<std::nullopt_t> : Described<abi::Kind::None> {
  static void put(abi::Stack&, std::nullopt_t) {}
};

template <>
struct Convert<std::nullptr_t> : Described<abi::Kind::None> {
  static void put(abi::Stack&, std::nullptr_t) {}
};

template <>
struct Convert<c10::Device> : Described<abi::Kind::Device> {
  static void put(abi::Stack& stack, c10::Device device) { stack.put(device.raw_); }
  static c10::Device get(abi::Stack& stack) { return c10::Device(take<abi::Device>(stack)); }
};

template <>
struct Convert<c10::Scalar> : Described<abi::Kind::Scalar> {
  static void put(abi::Stack& stack, const c10::Scalar& scalar) { stack.put(scalar.raw_); }
  static c10::Scalar get(abi::Stack& stack) {
    c10::Scalar scalar;
    stack.get(scalar.raw_);
    return scalar;
  }
};

template <>
struct Convert<Chars> : Described<abi::Kind::String> {
  static void put(abi::Stack& stack, Chars text) { stack.put(text); }
};
template <>
struct Convert<const char*> : Convert<Chars> {};

#ifdef WARPSMITH_FULL_STD
template <>
struct Convert<std::string> : Convert<Chars> {
  static std::string get(abi::Stack& stack) {
    const auto text = take<abi::Span<char>>(stack);
    return {text.data, text.size};
  }
};
#endif

template <class T>
struct Convert<std::optional<T>> : Described<abi::Kind::Optional, T> {
  static void put(abi::Stack& stack, const std::optional<T>& value) {
    stack.put(value.has_value());
    if (value) Convert<T>::put(stack, *value);
  }
  static std::optional<T> get(abi::Stack& stack) {
    if (take<bool>(stack)) return Convert<T>::get(stack);
    return std::nullopt;
  }
};

template <class T>
struct List {
  template <class Items>
  static void put(abi::Stack& stack, const Items& items) {
    stack.put(int64_t(items.size()));
    for (const T& item : items) Convert<T>::put(stack, item);
  }
  static std::vector<T> get(abi::Stack& stack) {
    std::vector<T> items;
    for (auto left = take<int64_t>(stack); left > 0; --left) {
      items.push_back(Convert<T>::get(stack));
    }
    return items;
  }
};

template <class T>
struct Convert<std::vector<T>> : List<T>, Described<abi::Kind::Vector, T> {};

template <class T>
struct Convert<c10::ArrayRef<T>> {
  static void put(abi::Stack& stack, c10::ArrayRef<T> items) { List<T>::put(stack, items); }
};

template <>
struct Convert<c10::OptionalIntArrayRef> {
  static void put(abi::Stack& stack, const c10::OptionalIntArrayRef& list) {
    stack.put(list.given_);
    if (list.given_) List<int64_t>::put(stack, list.items_);
  }
};

template <class Tuple, class... Items>
struct Fields : Described<abi::Kind::Tuple, Items...> {
  static void put(abi::Stack& stack, const Tuple& tuple) {
    std::apply([&](const Items&... items) { (Convert<Items>::put(stack, items), ...); }, tuple);
  }
  // Braces, unlike parentheses, fix the order of evaluation.
  static Tuple get([[maybe_unused]] abi::Stack& stack) {
    return Tuple{Convert<Items>::get(stack)...};
  }
};

template <class... Items>
struct Convert<std::tuple<Items...>> : Fields<std::tuple<Items...>, Items...> {};
template <class A, class B>
struct Convert<std::pair<A, B>> : Fields<std::pair<A, B>, A, B> {};

// Calls an operator, with every argument of its schema.
template <class Result, class... Arguments>
Result call(const abi::Operator* op, const Arguments&... arguments) {
  abi::Stack in, out;
  (Convert<Arguments>::put(in, arguments), ...);
  abi::call(op, in, out);
  if constexpr (!std::is_void_v<Result>) return Convert<Result>::get(out);
}

}  // namespace warpsmith::shim

#define WARPSMITH_CALL(Result, name, overload, ...)                                        \
  static const auto* const warpsmith_op = ::warpsmith::abi::find_operator(name, overload); \
  return ::warpsmith::shim::call<Result>(warpsmith_op, ##__VA_ARGS__)
