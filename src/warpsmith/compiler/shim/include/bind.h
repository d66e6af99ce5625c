// PYBIND11_MODULE and `m.def`. They only describe each function's types: the support library
// hands the description to the real pybind11, which converts arguments and raises errors.
#pragma once

#include "convert.h"

namespace warpsmith::shim {

// How a parameter is held between Python and the call. A view needs something to look at.
template <class T>
struct Held : Convert<T> {};
template <>
struct Held<c10::IntArrayRef> : List<int64_t>, Described<abi::Kind::IntArrayRef> {};

template <class T>
using Plain = std::remove_cv_t<std::remove_reference_t<T>>;

template <class Callable>
struct Signature : Signature<decltype(&Callable::operator())> {};

template <class Result, class... Arguments>
struct Signature<Result (*)(Arguments...)> {
  static constexpr size_t arity = sizeof...(Arguments);

  template <class Callable>
  static abi::Function describe(const Callable& callable) {
    static const abi::Type* const items[] = {Held<Plain<Arguments>>::type()..., nullptr};
    static const abi::Type arguments{abi::Kind::Tuple, {items, arity}};
    abi::Function function{};
    function.arguments = &arguments;
    function.result = Held<Plain<Result>>::type();
    function.callable = new Callable(callable);  // Modules are never unloaded.
    function.invoke = [](void* callable, abi::Stack& in, abi::Stack& out) {
      run(*static_cast<Callable*>(callable), in, out, std::index_sequence_for<Arguments...>());
    };
    return function;
  }

  template <class Callable, size_t... I>
  static void run(Callable& callable, [[maybe_unused]] abi::Stack& in,
                  [[maybe_unused]] abi::Stack& out, std::index_sequence<I...>) {
    [[maybe_unused]] std::tuple<decltype(Held<Plain<Arguments>>::get(in))...> held{
        Held<Plain<Arguments>>::get(in)...};
    if constexpr (std::is_void_v<Result>) {
      callable(std::get<I>(held)...);
    } else {
      Held<Plain<Result>>::put(out, callable(std::get<I>(held)...));
    }
  }
};

template <class Result, class... Arguments>
struct Signature<Result (*)(Arguments...) noexcept> : Signature<Result (*)(Arguments...)> {};
template <class Result, class Lambda, class... Arguments>
struct Signature<Result (Lambda::*)(Arguments...) const> : Signature<Result (*)(Arguments...)> {};

template <class Callable>
struct Wrapped {
  Callable callable;
};

}  // namespace warpsmith::shim

namespace pybind11 {

inline std::nullopt_t none() { return std::nullopt; }

struct arg {
  explicit arg(const char* name) : raw_{name, nullptr, nullptr} {}

  template <class T>
  arg& operator=(T value) {
    raw_.type = warpsmith::shim::Convert<T>::type();
    raw_.fallback = new warpsmith::abi::Stack;
    warpsmith::shim::Convert<T>::put(*raw_.fallback, value);
    return *this;
  }

  warpsmith::abi::Keyword raw_;
};

class module_ {
 public:
  explicit module_(warpsmith::abi::Module* module) : module_ptr_(module) {}

  template <class Callable, class... Extra>
  module_& def(const char* name, Callable callable, const Extra&... extra) {
    return define(name, callable, false, extra...);
  }
  template <class Callable, class... Extra>
  module_& def(const char* name, warpsmith::shim::Wrapped<Callable> wrapped,
               const Extra&... extra) {
    return define(name, wrapped.callable, true, extra...);
  }

  struct Doc {
    void operator=(const char* text) { warpsmith::abi::set_doc(module, text); }
    warpsmith::abi::Module* module;
  };
  Doc doc() { return {module_ptr_}; }

 private:
  template <class Callable, class... Extra>
  module_& define(const char* name, Callable callable, bool torch_errors, const Extra&... extra) {
    using Signature = warpsmith::shim::Signature<Callable>;
    constexpr size_t named = (0 + ... + std::is_same_v<Extra, arg>);
    static_assert(named == 0 || named == Signature::arity, "name every argument or none");
    warpsmith::abi::Keyword keywords[named + 1];
    auto function = Signature::describe(callable);
    function.name = name;
    function.torch_errors = torch_errors;
    function.keywords = {keywords, 0};
    (annotate(function, keywords, extra), ...);
    warpsmith::abi::define(module_ptr_, function);
    return *this;
  }

  using Function = warpsmith::abi::Function;
  static void annotate(Function& function, warpsmith::abi::Keyword*, const char* doc) {
    function.doc = doc;
  }
  static void annotate(Function& function, warpsmith::abi::Keyword* keywords, const arg& name) {
    keywords[function.keywords.size++] = name.raw_;
  }

  warpsmith::abi::Module* module_ptr_;
};

using module = module_;

}  // namespace pybind11

namespace py = pybind11;

namespace torch {
template <class Callable>
warpsmith::shim::Wrapped<Callable> wrap_pybind_function(Callable callable) {
  return {callable};
}
}  // namespace torch

#define PYBIND11_MODULE(name, variable) WARPSMITH_MODULE(name, variable)
#define WARPSMITH_MODULE(name, variable)                                        \
  static void warpsmith_fill_##name(::pybind11::module_&);                      \
  extern "C" __attribute__((visibility("default"))) void warpsmith_init_##name( \
      ::warpsmith::abi::Module* module) {                                       \
    ::pybind11::module_ wrapper(module);                                        \
    warpsmith_fill_##name(wrapper);                                             \
  }                                                                             \
  void warpsmith_fill_##name([[maybe_unused]] ::pybind11::module_& variable)
