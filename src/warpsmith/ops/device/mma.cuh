// 16×16 by 16×8 products on the tensor cores, for each storage type.
//
// Lane 4g + t supplies four terms of A's rows g and g + 8, and the same four terms of B's column
// g. It receives C's rows g and g + 8 in columns 2t and 2t + 1. Which four terms a lane takes is
// free as long as A and B agree, so lanes take neighbours in memory.
#pragma once

#include "warp.cuh"

struct alignas(16) Quad {
  float at[4] = {};
};

// Four neighbours of a row of `size` elements, from `first` on, and zeros past its end. The
// compiler may put off a read-only load until after a barrier, so kEarly makes it a plain one.
template <bool kPacked, bool kEarly = false, class T>
__device__ Quad load_quad(const T* row, int first, int size, i64 stride) {
  Quad quad;
  if constexpr (kPacked) {
    auto vec = Vec<T, 4>::filled(0.0f);
    const auto* const plain = reinterpret_cast<const Vec<T, 4>*>(row + first);
    if (first < size) vec = kEarly ? *plain : Vec<T, 4>::load(row + first);
    UNROLL for (int i = 0; i < 4; ++i) quad.at[i] = vec[i];
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      T element = {};
      if (first + i < size) element = row[(first + i) * stride];
      quad.at[i] = to_float(element);
    }
  }
  return quad;
}

// Atomically. Hopper has one instruction for it.
template <bool kHopper>
__device__ void add_quad(float* to, const Quad& quad) {
  if constexpr (kHopper) {
    ptx::add_four(to, quad.at);
  } else {
    UNROLL for (int i = 0; i < 4; ++i) atomicAdd(to + i, quad.at[i]);
  }
}

// A lane's four terms of a sum over 16 rows in shared memory. A pitch of 8 modulo 16 keeps a warp's
// reads in different banks.
template <int kPitch>
__device__ Quad read_column(const float (&rows)[16][kPitch], int column) {
  Quad quad;
  UNROLL for (int i = 0; i < 4; ++i) quad.at[i] = rows[threadIdx.x % 4 + 4 * i][column];
  return quad;
}

template <class T>
struct Mma {
  struct A {
    u32 words[4];
  };
  struct B {
    u32 words[2];
  };

  __device__ static A rows(Quad upper, Quad lower) { return rows(column(upper), column(lower)); }

  __device__ static A rows(B u, B l) { return {u.words[0], l.words[0], u.words[1], l.words[1]}; }

  __device__ static B column(Quad q) {
    return {to_pair<T>(q.at[0], q.at[1]), to_pair<T>(q.at[2], q.at[3])};
  }

  __device__ static void multiply(float (&c)[4], const A& a, const B& b) {
    if constexpr (kSame<T, Half>) {
      ptx::mma_half(c, a.words, b.words);
    } else {
      ptx::mma_bfloat(c, a.words, b.words);
    }
  }
};

// float32 accuracy from narrower products. With x = big + rest, where big has TF32's 11 bits,
//   a · b ≈ big(a) · big(b) + rest(a) · b + a · rest(b).
// The corrections are 2^-11 of the whole, so bfloat16 does for them: that costs two thirds of three
// TF32 products, and keeps float32's range. It leaves 2^-21 of error where TF32 would leave 2^-23,
// so plans define PRECISE_PRODUCTS for narrow layers: they gain no time, and are ill-conditioned.
template <>
struct Mma<float> {
#ifdef PRECISE_PRODUCTS
  static constexpr bool kPrecise = true;
#else
  static constexpr bool kPrecise = false;
#endif
  // `small` has the rests in TF32; or else the whole numbers in bfloat16, and then the rests.
  struct A {
    u32 big[8], small[8];
  };
  struct B {
    u32 big[4], small[4];
  };

  __device__ static u32 to_tf32(float x) { return (__float_as_uint(x) + 0x1000u) & 0xffffe000u; }

  __device__ static B column(Quad q) {
    B b;
    float rest[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      b.big[i] = to_tf32(q.at[i]);
      rest[i] = q.at[i] - __uint_as_float(b.big[i]);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const float* const pair = (i < 2 ? q.at : rest) + i % 2 * 2;
      // Rounding would turn the rest of a NaN into a zero.
      const u32 precise = rest[i] == rest[i] ? to_tf32(rest[i]) : __float_as_uint(rest[i]);
      b.small[i] = kPrecise ? precise : to_pair<BFloat>(pair[0], pair[1]);
    }
    return b;
  }

  __device__ static A rows(Quad upper, Quad lower) { return rows(column(upper), column(lower)); }

  __device__ static A rows(B u, B l) {
    A a;
    UNROLL for (int i = 0; i < 8; ++i) {
      a.big[i] = (i % 2 ? l : u).big[i / 2];
      a.small[i] = (i % 2 ? l : u).small[i / 2];
    }
    return a;
  }

  // The tensor cores truncate their sums, a bias that would grow with the length of the product. So
  // they start from zero, and the running sum is rounded properly outside them.
  __device__ static void multiply(float (&c)[4], const A& a, const B& b) {
    float product[4] = {};
    if constexpr (kPrecise) {
      UNROLL for (int half = 0; half < 2; ++half) {
        ptx::mma_tf32(product, a.small + 4 * half, b.big + 2 * half);
        ptx::mma_tf32(product, a.big + 4 * half, b.small + 2 * half);
      }
    } else {
      ptx::mma_bfloat(product, a.small + 4, b.small);
      ptx::mma_bfloat(product, a.small, b.small + 2);
    }
    ptx::mma_tf32(product, a.big, b.big);
    ptx::mma_tf32(product, a.big + 4, b.big + 2);
    UNROLL for (int i = 0; i < 4; ++i) c[i] += product[i];
  }
};

// load_quad as an operand. Where nothing needs converting, nothing waits for the load.
template <class T, bool kPacked, bool kReadOnce = false, class Stored>
__device__ typename Mma<T>::B load_operand(const Stored* row, int first, int size, i64 stride) {
  if constexpr (kPacked && kSame<T, Stored> && sizeof(T) == 2) {
    const auto* const from = reinterpret_cast<const uint2*>(row + first);
    uint2 words = {};
    if (first < size) words = kReadOnce ? ptx::load_once(from) : __ldg(from);
    return {words.x, words.y};
  } else {
    return Mma<T>::column(load_quad<kPacked>(row, first, size, stride));
  }
}

// A 16×16 block of weights as two B operands. In memory the lanes' 16-byte pieces interleave, so
// that a warp reads them without bank conflicts.
template <class T>
struct WeightBlock {
  typename Mma<T>::B half[2];

  static constexpr int kPieces = sizeof(half) / sizeof(uint4);
  static constexpr int kSize = kPieces * kWarp;  // in uint4
  struct Pieces {
    uint4 at[kPieces];
  };

  // `blocks` points at the lane's own first piece.
  __device__ static WeightBlock load(const uint4* blocks, int index) {
    Pieces pieces;
    UNROLL for (int i = 0; i < kPieces; ++i) pieces.at[i] = blocks[index * kSize + i * kWarp];
    return __builtin_bit_cast(WeightBlock, pieces);
  }

  __device__ void store(uint4* blocks, int index) const {
    const Pieces pieces = __builtin_bit_cast(Pieces, *this);
    UNROLL for (int i = 0; i < kPieces; ++i) blocks[index * kSize + i * kWarp] = pieces.at[i];
  }
};
