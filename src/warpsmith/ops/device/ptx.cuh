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

// The same for two 16-bit numbers at once.
__device__ inline unsigned max_halves(unsigned a, unsigned b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline unsigned max_bfloats(unsigned a, unsigned b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Hides a value's origin, so the compiler derives from it again what it would have kept.
__device__ inline void forget_origin(unsigned& word) { asm volatile("" : "+r"(word)); }
__device__ inline void forget_origin(float& value) { asm volatile("" : "+f"(value)); }
template <class T>
__device__ void forget_origin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Written as assignments, these are split into a store for each word.
__device__ inline void store(void* address, unsigned a, unsigned b) {
  asm volatile("st.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(a), "r"(b) : "memory");
}

__device__ inline void store(void* address, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// For what is read once, and would push other data out of L1.
__device__ inline uint2 load_once(const uint2* address) {
  uint2 words;
  asm("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
      : "=r"(words.x), "=r"(words.y)
      : "l"(address));
  return words;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts to copy 16 aligned bytes to shared memory. L2 fetches the whole cache line, since a
// neighbouring tile will want the rest.
__device__ inline void start_copy(void* shared, const void* global) {
  const unsigned to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(global)
               : "memory");
}

// The same, but zeros unless `inside`. L2 lets go of these bytes first, unless they are to `stay`.
__device__ inline void start_copy_if(bool inside, void* shared, const void* global, bool stay) {
  unsigned long long normal, first;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  const unsigned to = __cvta_generic_to_shared(shared);
  asm volatile(
      "{ .reg .pred outside; setp.eq.u32 outside, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, outside, %3; }" ::"r"(to),
      "l"(global), "r"(unsigned(inside)), "l"(stay ? normal : first)
      : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The first closes a group of copies, which may be empty. The second waits for all but the latest.
__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kLatest>
__device__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Programmatic dependent launch (sm_90 on): a dependent grid may start once every block of the
// prior grid has called the first of these, or ended. The second waits for the prior grid's end.
// Read its results with plain loads: the compiler moves an __ldg across the wait, either way.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Between blocks that run at the same time: `poll` sees both words of a `publish`, or neither.
__device__ inline void publish(uint2* address, uint2 words) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address),
               "l"(__builtin_bit_cast(unsigned long long, words)));
}

__device__ inline uint2 poll(const uint2* address) {
  unsigned long long words;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(words) : "l"(address));
  return __builtin_bit_cast(uint2, words);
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

// Products of a warpgroup, four warps that run in step: sm_90a only. Each warp has its own 16×16 a,
// laid out as for mma, and its own c of kBlocks 16×16 blocks. `descriptor` points at 128-byte
// pieces of 8 columns and 8 terms: the two that hold a column's terms are neighbours.
#define WARPSMITH_FOUR(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define WARPSMITH_PAIR(c, i)                                                     \
  WARPSMITH_FOUR(c[i][0]), WARPSMITH_FOUR(c[i][1]), WARPSMITH_FOUR(c[i + 1][0]), \
      WARPSMITH_FOUR(c[i + 1][1])
#define WARPSMITH_C32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WARPSMITH_C64 \
  WARPSMITH_C32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WARPSMITH_C96 \
  WARPSMITH_C64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define WARPSMITH_WGMMA_OF(types, columns, a_and_b, keep, ...)               \
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " keep                  \
               ", 0;\n"                                                      \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types \
               " {" WARPSMITH_C##columns "}, " a_and_b ", keep, 1, 1, 0; }"  \
               : __VA_ARGS__                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(unsigned(adds)))
#define WARPSMITH_WGMMA(name, types)                                                           \
  template <int kBlocks>                                                                       \
  __device__ void name(float (&c)[kBlocks][2][4], const unsigned* a,                           \
                       unsigned long long descriptor, bool adds) {                             \
    if constexpr (kBlocks == 2) {                                                              \
      WARPSMITH_WGMMA_OF(types, 32, "{%16, %17, %18, %19}, %20", "%21", WARPSMITH_PAIR(c, 0)); \
    } else if constexpr (kBlocks == 4) {                                                       \
      WARPSMITH_WGMMA_OF(types, 64, "{%32, %33, %34, %35}, %36", "%37", WARPSMITH_PAIR(c, 0),  \
                         WARPSMITH_PAIR(c, 2));                                                \
    } else {                                                                                   \
      static_assert(kBlocks == 6);                                                             \
      WARPSMITH_WGMMA_OF(types, 96, "{%48, %49, %50, %51}, %52", "%53", WARPSMITH_PAIR(c, 0),  \
                         WARPSMITH_PAIR(c, 2), WARPSMITH_PAIR(c, 4));                          \
    }                                                                                          \
  }
WARPSMITH_WGMMA(wgmma_half, "f16.f16")
WARPSMITH_WGMMA(wgmma_bfloat, "bf16.bf16")

// Describes such pieces. Adding 1 to it moves on by 16 bytes.
__device__ inline unsigned long long describe(const void* shared) {
  const unsigned address = unsigned(__cvta_generic_to_shared(shared)) / 16 % 0x4000;
  return (256ull / 16 << 32) | (128 / 16 << 16) | address;
}

// A run of such products starts after the first of these, and ends with the second. The third
// waits for their results.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Lets them see what this thread has written to shared memory.
__device__ inline void show_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Whether any thread of the warpgroup says yes.
__device__ inline bool warpgroup_any(bool vote) {
  unsigned result;
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.ne.u32 p, %1, 0;\n"
      "bar.red.or.pred p, %2, 128, p;\n"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "r"(unsigned(vote)), "r"(1 + threadIdx.x / 128));
  return result;
}

// Shared memory through which the blocks of a cluster (sm_90 and newer) send each other kWords
// words, once. A cluster barrier would do too, but costs a fence over all of global memory.
template <int kWords>
struct ClusterExchange {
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
