// The AT_DISPATCH macros, which run a lambda with `scalar_t` set to a dtype's C++ type.
#pragma once

#include "core.h"

#define AT_DISPATCH_SWITCH(TYPE, NAME, ...)                                                 \
  [&] {                                                                                     \
    const ::c10::ScalarType warpsmith_dtype = TYPE;                                         \
    constexpr const char* warpsmith_name = NAME;                                            \
    switch (warpsmith_dtype) {                                                              \
      __VA_ARGS__                                                                           \
      default:                                                                              \
        TORCH_CHECK_NOT_IMPLEMENTED(false, '"', warpsmith_name, "\" not implemented for '", \
                                    warpsmith_dtype, "'");                                  \
    }                                                                                       \
  }()

#define AT_DISPATCH_CASE(DTYPE, ...)                                                   \
  case DTYPE: {                                                                        \
    using scalar_t [[maybe_unused]] = typename ::warpsmith::shim::TypeOf<DTYPE>::type; \
    return __VA_ARGS__();                                                              \
  }

#define AT_DISPATCH_CASE_FLOATING_TYPES(...) \
  AT_DISPATCH_CASE(::c10::kDouble, __VA_ARGS__) AT_DISPATCH_CASE(::c10::kFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...)  \
  AT_DISPATCH_CASE(::c10::kByte, __VA_ARGS__) \
  AT_DISPATCH_CASE(::c10::kChar, __VA_ARGS__) \
  AT_DISPATCH_CASE(::c10::kInt, __VA_ARGS__)  \
  AT_DISPATCH_CASE(::c10::kLong, __VA_ARGS__) \
  AT_DISPATCH_CASE(::c10::kShort, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) \
  AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)

#define WARPSMITH_DISPATCH(CASES, TYPE, NAME, ...) \
  AT_DISPATCH_SWITCH(TYPE, NAME, CASES(__VA_ARGS__))
#define WARPSMITH_DISPATCH_AND(CASES, A, TYPE, NAME, ...) \
  AT_DISPATCH_SWITCH(TYPE, NAME, CASES(__VA_ARGS__) AT_DISPATCH_CASE(A, __VA_ARGS__))
#define WARPSMITH_DISPATCH_AND2(CASES, A, B, TYPE, NAME, ...)            \
  AT_DISPATCH_SWITCH(TYPE, NAME,                                         \
                     CASES(__VA_ARGS__) AT_DISPATCH_CASE(A, __VA_ARGS__) \
                         AT_DISPATCH_CASE(B, __VA_ARGS__))

#define AT_DISPATCH_FLOATING_TYPES(...) \
  WARPSMITH_DISPATCH(AT_DISPATCH_CASE_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) \
  WARPSMITH_DISPATCH_AND(AT_DISPATCH_CASE_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) \
  WARPSMITH_DISPATCH_AND2(AT_DISPATCH_CASE_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) \
  AT_DISPATCH_FLOATING_TYPES_AND(::c10::kHalf, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) \
  WARPSMITH_DISPATCH(AT_DISPATCH_CASE_INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) WARPSMITH_DISPATCH(AT_DISPATCH_CASE_ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) \
  WARPSMITH_DISPATCH_AND(AT_DISPATCH_CASE_ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) \
  WARPSMITH_DISPATCH_AND2(AT_DISPATCH_CASE_ALL_TYPES, __VA_ARGS__)
