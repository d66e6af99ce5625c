// The storage types, and how they become float and back.
#pragma once

#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i64 = long long;
using u32 = unsigned;
using u16 = unsigned short;

constexpr float kLargest = 3.402823466e38f;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000u);
constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000u);
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

struct Half {
  u16 bits;
};

struct BFloat {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

__device__ inline float to_float(float x) { return x; }
__device__ inline float to_float(bool x) { return x; }
__device__ inline float to_float(Half x) { return ptx::from_half(x.bits); }
__device__ inline float to_float(BFloat x) { return __uint_as_float(u32(x.bits) << 16); }

// Two 16-bit numbers in one register.
template <class T>
__device__ u32 to_pair(float low, float high) {
  return kSame<T, Half> ? ptx::to_halves(low, high) : ptx::to_bfloats(low, high);
}

template <class T>
__device__ T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{u16(to_pair<T>(x, 0.0f))};
  }
}

// The low bits of an address, counted in elements.
template <class T>
__device__ u32 elements_to(T* address) {
  return u32(reinterpret_cast<unsigned long long>(address)) / sizeof(T);
}

// A vector: N neighbouring elements, moved by one instruction and left packed in their registers.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Vec {
  static constexpr int kSize = N;
  static constexpr int kWords = N * sizeof(T) / 4;
  u32 words[kWords];

  template <class Element>
  __device__ static Vec of(Element element) {
    Vec vec;
    UNROLL for (int w = 0; w < kWords; ++w) {
      if constexpr (kSame<T, float>) {
        vec.words[w] = __float_as_uint(element(w));
      } else {
        vec.words[w] = to_pair<T>(element(2 * w), element(2 * w + 1));
      }
    }
    return vec;
  }

  __device__ static Vec filled(float value) {
    return of([=](int) { return value; });
  }

  __device__ static Vec load(const T* first) {
    if constexpr (kWords == 2) {
      const uint2 raw = __ldg(reinterpret_cast<const uint2*>(first));
      return {raw.x, raw.y};
    } else {
      const uint4 raw = __ldg(reinterpret_cast<const uint4*>(first));
      return {raw.x, raw.y, raw.z, raw.w};
    }
  }

  // What starts `shift` elements into this vector and goes on in the next.
  __device__ Vec joined(const Vec& next, int shift) const {
    static_assert(kWords == 4);
    const int bytes = shift * sizeof(T);
    u32 both[8];
    UNROLL for (int w = 0; w < 4; ++w) both[w] = words[w], both[w + 4] = next.words[w];
    UNROLL for (int w = 0; w < 6; ++w) both[w] = bytes & 8 ? both[w + 2] : both[w];
    return shifted(both, bytes);
  }

  // What starts `bytes` % 8 into six words.
  __device__ static Vec shifted(u32* words, int bytes) {
    UNROLL for (int w = 0; w < 5; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
    Vec vec;
    UNROLL for (int w = 0; w < 4; ++w) {
      vec.words[w] =
          sizeof(T) == 4 ? words[w] : __funnelshift_r(words[w], words[w + 1], 8 * bytes & 16);
    }
    return vec;
  }

  __device__ void store(T* first) const {
    if constexpr (kWords == 2) {
      ptx::store(first, words[0], words[1]);
    } else {
      ptx::store(first, words[0], words[1], words[2], words[3]);
    }
  }

  // For results that should be the first to leave the caches.
  __device__ void store_streaming(T* first) const {
    if constexpr (kWords == 2) {
      __stcs(reinterpret_cast<uint2*>(first), uint2{words[0], words[1]});
    } else {
      __stcs(reinterpret_cast<uint4*>(first), uint4{words[0], words[1], words[2], words[3]});
    }
  }

  // Without this the compiler keeps 16-bit data unpacked across a reduction, and spills. ptxas
  // sees through all but a `zero` that it can't know.
  __device__ void keep_packed(u32 zero = 0) {
    if constexpr (sizeof(T) == 2) {
      UNROLL for (u32& word : words) ptx::forget_origin(word ^= zero);
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (kSame<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (kSame<T, BFloat>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      return ptx::from_half(u16(words[i / 2] >> (i % 2 * 16)));
    }
  }
};

// A vector or matrix whose type is known only at run time. Small operands are read this way, so
// they need neither a copy nor a kernel variant. See operand.py.
struct Operand {
  enum : i64 { kFloat, kHalf, kBFloat };
  i64 type, row_stride, column_stride;

  // Zero unless `inside`.
  __device__ float load(const void* data, i64 row, i64 column, bool inside = true) const {
    const void* const element = static_cast<const char*>(data) + offset(row, column);
    // With no branch between them, the loads of several calls are in flight together.
    const int kind = type;
    float wide = 0.0f;
    u16 bits = 0;
    if (inside && kind == kFloat) wide = __ldg(static_cast<const float*>(element));
    if (inside && kind != kFloat) bits = __ldg(static_cast<const u16*>(element));
    const float narrow = kind == kHalf ? to_float(Half{bits}) : to_float(BFloat{bits});
    return kind == kFloat ? wide : narrow;
  }

  __device__ void store(void* data, i64 row, i64 column, float value) const {
    void* const element = static_cast<char*>(data) + offset(row, column);
    const int kind = type;
    const u16 bits = kind == kHalf ? from_float<Half>(value).bits : from_float<BFloat>(value).bits;
    if (kind == kFloat) *static_cast<float*>(element) = value;
    if (kind != kFloat) *static_cast<u16*>(element) = bits;
  }

  __device__ i64 offset(i64 row, i64 column) const {
    const int shift = int(type) == kFloat ? 2 : 1;
    return row * (row_stride << shift) + column * (column_stride << shift);
  }
};

__device__ inline float fast_exp(float x) { return ptx::exp2(x * kLog2E); }
