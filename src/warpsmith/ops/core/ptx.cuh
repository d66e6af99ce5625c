// Every instruction that needs inline PTX. The kernels include no CUDA header, so NVRTC alone
// builds them, and quickly.
#ifndef WARPSMITH_PTX_CUH
#define WARPSMITH_PTX_CUH

namespace ptx {

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned to_halves(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline unsigned to_bfloats(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// One special-function instruction each: good to 2^-22, and tanh to 2^-11.
__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf, this keeps a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Hides a value's origin, so the compiler derives from it again what it would have kept.
__device__ inline void forget_origin(unsigned& word) { asm volatile("" : "+r"(word)); }

// Written as assignments, these are split into a store for each word.
__device__ inline void store(void* address, unsigned a, unsigned b) {
  asm volatile("st.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(a), "r"(b) : "memory");
}

__device__ inline void store(void* address, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Four atomic additions in one instruction: sm_90 and newer.
__device__ inline void add_four(float* address, const float (&values)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

template <class T>
__device__ inline T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// c += a · b on the tensor cores: a is 16×16 (16×8 in TF32), and c is 16×8.
#define WARPSMITH_MMA(name, shape_and_types)                                         \
  __device__ inline void name(float (&c)[4], const unsigned* a, const unsigned* b) { \
    asm("mma.sync.aligned." shape_and_types                                          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));         \
  }
WARPSMITH_MMA(mma_half, "m16n8k16.row.col.f32.f16.f16.f32")
WARPSMITH_MMA(mma_bfloat, "m16n8k16.row.col.f32.bf16.bf16.f32")
WARPSMITH_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef WARPSMITH_MMA

// Shared memory through which the blocks of a cluster (sm_90 and newer) send each other kWords
// words, once. A cluster barrier would do too, but costs a fence over all of global memory.
template <int kWords>
struct ClusterMail {
  unsigned long long arrivals;
  unsigned from[8][kWords];

  // All threads call this early, so that the wait for the other blocks hides behind their loads.
  __device__ void open(int blocks) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&arrivals)),
          "r"(4 * kWords * blocks)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // All threads call this. Afterwards from[b] has the words of block b.
  __device__ void exchange(const unsigned* words, int rank, int blocks) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x < blocks) {
      for (int i = 0; i < kWords; ++i) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                in_block(&from[rank][i], threadIdx.x)),
            "r"(words[i]), "r"(in_block(&arrivals, threadIdx.x))
            : "memory");
      }
    }
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
        "@!done bra again; }" ::"r"(address(&arrivals))
        : "memory");
  }

  __device__ static unsigned address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }

  __device__ static unsigned in_block(const void* shared, unsigned rank) {
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(rank));
    return remote;
  }
};

}  // namespace ptx

#endif
