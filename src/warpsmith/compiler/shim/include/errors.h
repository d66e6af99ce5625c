// TORCH_CHECK and its kin. Part of core.h.
#pragma once

namespace warpsmith::shim {

// How a value is written into a message. The other headers add their types.
template <class T>
struct Print {
  static void to(abi::Message& out, const T& x) {
    if constexpr (std::is_convertible_v<const T&, Chars>) {
      out.add(Chars(x));
    } else if constexpr (std::is_integral_v<T> && sizeof(T) == 1 && !std::is_same_v<T, bool>) {
      out.add(abi::Span<char>{reinterpret_cast<const char*>(&x), 1});
    } else if constexpr (std::is_floating_point_v<T>) {
      out.add(double(x));
    } else if constexpr (std::is_pointer_v<T>) {
      out.add(static_cast<const void*>(x));
    } else if constexpr (std::is_unsigned_v<T>) {
      out.add(uint64_t{x});
    } else {
      static_assert(!std::is_class_v<T>, "the fast build can't print this type");
      const int64_t number = x;
      out.add(number);
    }
  }
};

template <class... Parts>
[[noreturn]] void fail(abi::Error error, abi::Location where, const char* otherwise,
                       const Parts&... parts) {
  abi::Message message;
  if constexpr (sizeof...(Parts) == 0) message.add(Chars(otherwise));
  (Print<Parts>::to(message, parts), ...);
  message.raise(error, where);
}

template <class... Parts>
void warn(abi::Location where, const Parts&... parts) {
  abi::Message message;
  (Print<Parts>::to(message, parts), ...);
  message.warn(where);
}

}  // namespace warpsmith::shim

#ifdef WARPSMITH_FULL_STD
#define WARPSMITH_STREAMABLE(Type)                                        \
  inline std::ostream& operator<<(std::ostream& out, const Type& value) { \
    warpsmith::abi::Message message;                                      \
    warpsmith::shim::Print<Type>::to(message, value);                     \
    return out << message.text();                                         \
  }
#else
#define WARPSMITH_STREAMABLE(Type)
#endif

#define WARPSMITH_HERE (::warpsmith::abi::Location{__func__, __FILE__, uint32_t(__LINE__)})

// A bare `if`, as in PyTorch: solutions do leave out the semicolon after it.
#define WARPSMITH_CHECK(error, cond, text, ...)                                              \
  if (!(cond)) {                                                                             \
    ::warpsmith::shim::fail(::warpsmith::abi::Error::error, WARPSMITH_HERE,                \
                            "Expected " text                                               \
                            " to be true, but got false.  (Could this error message be "   \
                            "improved?  If so, please report an enhancement request to "   \
                            "PyTorch.)",                                                   \
                            ##__VA_ARGS__); \
  }
#define WARPSMITH_TEXT(cond) #cond
#define TORCH_CHECK(cond, ...) WARPSMITH_CHECK(Runtime, cond, WARPSMITH_TEXT(cond), ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(cond, ...) WARPSMITH_CHECK(Index, cond, WARPSMITH_TEXT(cond), __VA_ARGS__)
#define TORCH_CHECK_VALUE(cond, ...) WARPSMITH_CHECK(Value, cond, WARPSMITH_TEXT(cond), __VA_ARGS__)
#define TORCH_CHECK_TYPE(cond, ...) WARPSMITH_CHECK(Type, cond, WARPSMITH_TEXT(cond), __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(cond, ...) \
  WARPSMITH_CHECK(NotImplemented, cond, WARPSMITH_TEXT(cond), __VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(cond, ...) \
  WARPSMITH_CHECK(Runtime, cond, "",                                                       \
                  #cond " INTERNAL ASSERT FAILED at " C10_STRINGIZE(__FILE__) ":"          \
                  C10_STRINGIZE(__LINE__) ", please report a bug to PyTorch. ",            \
                  ##__VA_ARGS__)
#define TORCH_WARN(...) ::warpsmith::shim::warn(WARPSMITH_HERE, __VA_ARGS__);
#define AT_ASSERT(...)                  \
  do {                                  \
    TORCH_INTERNAL_ASSERT(__VA_ARGS__); \
  } while (false)
#define AT_ASSERTM(cond, ...) AT_ASSERT(cond, __VA_ARGS__)
#define AT_ERROR(...)                \
  do {                               \
    TORCH_CHECK(false, __VA_ARGS__); \
  } while (false)
