// Enough of CUDA to run the kernels' own source on a CPU, in place of ptx.cuh. A block is an OS
// thread and its threads are coroutines, which switch at barriers and warp-wide instructions.
#define WARPSMITH_PTX_CUH

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static thread_local

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Index {
  unsigned x, y;
};

static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;

namespace emulator {

constexpr int kStackBytes = 1 << 16, kGuardBytes = 256, kFenceBytes = 1 << 16, kMostCopies = 32;

struct Barrier {
  int waiting, phase;
};

struct Copies {
  struct {
    uint4 words, *to;
    int group;
  } at[kMostCopies];
  int started, landed, groups;
};

struct Block {
  ucontext_t scheduler, threads[1024];
  bool finished[1024];
  int running, alive;
  long progress;
  Barrier all, warps[32], groups[8];
  bool votes[1024];
  Copies copies[1024];
  unsigned offers[32][2][32][6];  // [warp][parity of the phase][lane]
  char* shared;
};

static thread_local Block* block;
static thread_local char anchor;  // a block's static shared memory lies at a fixed distance from it
static char* anchors[8];
static pthread_barrier_t cluster_barrier;

inline void fail(const char* why) {
  fprintf(stderr, "emulator: %s\n", why);
  abort();
}

template <class Expected>
void meet(Barrier& barrier, Expected expected) {
  const int phase = barrier.phase;
  ++barrier.waiting;
  ++block->progress;
  while (barrier.phase == phase) {
    if (barrier.waiting == expected()) {
      barrier = {0, phase + 1};
    } else {
      swapcontext(&block->threads[block->running], &block->scheduler);
    }
  }
}

inline int lane() { return block->running % 32; }

// Every lane of the warp offers some words, and then sees those of all lanes.
inline auto share(const void* words, int bytes) {
  Barrier& barrier = block->warps[block->running / 32];
  auto& offers = block->offers[block->running / 32][barrier.phase % 2];
  memcpy(offers[lane()], words, bytes);
  meet(barrier, [] { return 32; });
  return offers;
}

template <class T>
T* aligned(T* address) {
  if (reinterpret_cast<size_t>(address) % sizeof(T)) fail("misaligned address");
  return address;
}

}  // namespace emulator

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline void __trap() { emulator::fail("trap"); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits) {
  return (1ull * high << 32 | low) >> bits % 32;
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <class T>
T __ldg(const T* address) {
  return *emulator::aligned(address);
}
template <class T>
void __stcs(T* address, T value) {
  *emulator::aligned(address) = value;
}
template <class T>
void __stwb(T* address, T value) {
  __stcs(address, value);
}
template <class T>
T atomicAdd(T* address, T value) {
  *address += value;
  return *address - value;
}
template <class T>
T atomicMax(T* address, T value) {
  const T old = *address;
  *address = max(old, value);
  return old;
}

inline void __syncthreads() {
  emulator::meet(emulator::block->all, [] { return emulator::block->alive; });
}
inline void __syncwarp() { emulator::share("", 0); }

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  const int lane = emulator::lane() / width * width + source % width;
  return __builtin_bit_cast(T, emulator::share(&value, 4)[lane][0]);
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int bits) {
  return __shfl_sync(lanes, value, emulator::lane() ^ bits);
}
inline unsigned __ballot_sync(unsigned, unsigned vote) {
  const auto votes = emulator::share(&vote, 4);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane][0] << lane;
  return bits;
}

inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }

namespace ptx {

inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned to_halves(float low, float high) {
  const auto bits = [](float x) -> unsigned {
    return __builtin_bit_cast(unsigned short, _Float16(x));
  };
  return bits(low) | bits(high) << 16;
}
inline unsigned to_bfloats(float low, float high) {
  const auto bits = [](float x) {
    const unsigned word = __float_as_uint(x);
    return x != x ? 0x7fffu : (word + 0x7fffu + (word >> 16 & 1)) >> 16;
  };
  return bits(low) | bits(high) << 16;
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
inline float exp2(float x) { return flushed(exp2f(x)); }
inline float log2(float x) { return log2f(flushed(x)); }
inline float reciprocal(float x) { return flushed(1.0f / flushed(x)); }
inline float tanh(float x) { return tanhf(x); }
inline float max_or_nan(float a, float b) { return a != a || b != b ? NAN : fmaxf(a, b); }
template <class T>
void forget_origin(T&) {}
inline void store(void* address, unsigned a, unsigned b) { *static_cast<uint2*>(address) = {a, b}; }
inline void store(void* address, unsigned a, unsigned b, unsigned c, unsigned d) {
  *static_cast<uint4*>(address) = {a, b, c, d};
}
inline uint2 load_once(const uint2* address) { return __ldg(address); }
inline void prefetch(const void*) {}
template <class Convert>
unsigned max_pairs(unsigned a, unsigned b, Convert value) {
  const auto larger = [&](unsigned short x, unsigned short y) -> unsigned {
    return value(x) != value(x) || value(x) > value(y) ? x : y;
  };
  return larger(a, b) | larger(a >> 16, b >> 16) << 16;
}
inline unsigned max_halves(unsigned a, unsigned b) { return max_pairs(a, b, from_half); }
inline unsigned max_bfloats(unsigned a, unsigned b) {
  return max_pairs(a, b, [](unsigned bits) { return __uint_as_float(bits << 16); });
}
inline void start_copy(void* shared, const void* global) {
  *emulator::aligned(static_cast<uint4*>(shared)) = __ldg(static_cast<const uint4*>(global));
}
inline void await_copies() {}
// These copies land as late as they may, so that a wait for too few shows.
inline void start_copy_if(bool inside, void* shared, const void* global, bool) {
  emulator::Copies& copies = emulator::block->copies[emulator::block->running];
  if (copies.started - copies.landed == emulator::kMostCopies) emulator::fail("too many copies");
  const uint4 words = inside ? __ldg(static_cast<const uint4*>(global)) : uint4{};
  uint4* const to = emulator::aligned(static_cast<uint4*>(shared));
  copies.at[copies.started++ % emulator::kMostCopies] = {words, to, copies.groups};
  memset(to, 0xff, sizeof(*to));
}
inline void end_copy_group() { ++emulator::block->copies[emulator::block->running].groups; }
template <int kLatest>
void await_copy_groups() {
  emulator::Copies& copies = emulator::block->copies[emulator::block->running];
  for (; copies.landed < copies.started; ++copies.landed) {
    const auto [words, to, group] = copies.at[copies.landed % emulator::kMostCopies];
    if (group >= copies.groups - kLatest) return;
    *to = words;
  }
}
inline void launch_dependents() {}
inline void await_prior_grid() {}
inline void publish(uint2* address, uint2 words) {
  __atomic_store(address, &words, __ATOMIC_RELAXED);
}
// Gives way to the other threads of the block, and to the other blocks: the wait may be for them.
inline uint2 poll(const uint2* address) {
  ++emulator::block->progress;
  swapcontext(&emulator::block->threads[emulator::block->running], &emulator::block->scheduler);
  uint2 words;
  __atomic_load(address, &words, __ATOMIC_RELAXED);
  return words;
}
inline void add_four(float* address, const float (&values)[4]) {
  emulator::aligned(reinterpret_cast<uint4*>(address));
  for (int i = 0; i < 4; ++i) address[i] += values[i];
}

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::block->shared);
}

// term(word, i) is the i-th of the kTerms numbers in a register.
template <int kTerms, class Term>
void mma(float (&c)[4], const unsigned* a, const unsigned* b, Term term) {
  const unsigned ours[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto all = emulator::share(ours, sizeof(ours));
  for (int at = 0; at < 4; ++at) {
    const int row = emulator::lane() / 4, column = emulator::lane() % 4 * 2 + at % 2;
    double sum = c[at];
    for (int k = 0; k < 8 * kTerms; ++k) {
      const int t = k / kTerms % 4, half = k / kTerms / 4;
      sum += double(term(all[4 * row + t][2 * half + at / 2], k % kTerms)) *
             term(all[4 * column + t][4 + half], k % kTerms);
    }
    c[at] = sum;
  }
}
inline void mma_half(float (&c)[4], const unsigned* a, const unsigned* b) {
  mma<2>(c, a, b, [](unsigned word, int i) { return from_half(word >> 16 * i); });
}
inline void mma_bfloat(float (&c)[4], const unsigned* a, const unsigned* b) {
  mma<2>(c, a, b, [](unsigned word, int i) { return __uint_as_float(word >> 16 * i << 16); });
}
inline void mma_tf32(float (&c)[4], const unsigned* a, const unsigned* b) {
  mma<1>(c, a, b, [](unsigned word, int) { return __uint_as_float(word & 0xffffe000u); });
}

inline unsigned describe(const void* shared) {
  return static_cast<const uint4*>(shared) - shared_memory<uint4>();
}
template <int kBlocks, class Mma>
void wgmma(float (&c)[kBlocks][2][4], const unsigned* a, unsigned b, bool adds, Mma mma) {
  if (!adds) memset(c, 0, sizeof(c));
  for (int tile = 0; tile < 2 * kBlocks; ++tile) {
    const unsigned* const pieces = shared_memory<unsigned>() + 4 * b + 64 * tile + emulator::lane();
    const unsigned ours[2] = {pieces[0], pieces[32]};
    mma(c[tile / 2][tile % 2], a, ours);
  }
}
void wgmma_half(auto& c, auto... rest) { wgmma(c, rest..., mma_half); }
void wgmma_bfloat(auto& c, auto... rest) { wgmma(c, rest..., mma_bfloat); }
inline void meet_warpgroup() {
  emulator::meet(emulator::block->groups[emulator::block->running / 128], [] { return 128; });
}
inline void begin_products() { meet_warpgroup(); }
inline void end_products() {}
inline void await_products() {}
inline void show_to_products() {}
inline bool warpgroup_any(bool vote) {
  emulator::block->votes[emulator::block->running] = vote;
  meet_warpgroup();
  const bool any = memchr(emulator::block->votes + emulator::block->running / 128 * 128, 1, 128);
  meet_warpgroup();
  return any;
}

template <int kWords>
struct ClusterExchange {
  unsigned from[8][kWords];

  void open(int) {}

  void exchange(const unsigned* words, int rank, int blocks) {
    __syncthreads();
    if (emulator::block->running == 0) {
      pthread_barrier_wait(&emulator::cluster_barrier);
      const auto distance = reinterpret_cast<char*>(from[rank]) - &emulator::anchor;
      for (int to = 0; to < blocks; ++to)
        memcpy(emulator::anchors[to] + distance, words, 4 * kWords);
      pthread_barrier_wait(&emulator::cluster_barrier);
    }
    __syncthreads();
  }
};

}  // namespace ptx

namespace emulator {

static void (*body)();
static int shared_bytes, cluster;

inline void run_block(char* stacks) {
  const int threads = blockDim.x * blockDim.y;
  memset(block->shared, 0xff, shared_bytes + kGuardBytes);  // NaN, to show a read before a write
  block->alive = threads;
  for (int i = 0; i < threads; ++i) {
    ucontext_t& thread = block->threads[i];
    getcontext(&thread);
    thread.uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
    thread.uc_link = &block->scheduler;
    block->finished[i] = false;
    block->copies[i] = {};
    void (*start)() = [] {
      body();
      block->finished[block->running] = true;
      --block->alive;
      ++block->progress;
    };
    makecontext(&thread, start, 0);
  }
  while (block->alive) {
    const long before = block->progress;
    for (int i = 0; i < threads; ++i) {
      if (block->finished[i]) continue;
      block->running = i;
      threadIdx = {i % blockDim.x, i / blockDim.x};
      swapcontext(&block->scheduler, &block->threads[i]);
    }
    if (block->progress == before) fail("threads wait at a barrier that others never reach");
  }
  for (int i = 0; i < kGuardBytes; ++i) {
    if (block->shared[shared_bytes + i] != char(0xff)) fail("write past the end of shared memory");
  }
}

// Runs the blocks that have one rank in their clusters.
inline void* run_rank(void* rank_as_pointer) {
  const unsigned rank = reinterpret_cast<size_t>(rank_as_pointer);
  anchors[rank] = &anchor;
  block = static_cast<Block*>(calloc(1, sizeof(Block)));
  // Pages that can't be touched lie before it, since a GPU may fault on a read that goes unused.
  const int mapped_bytes = kFenceBytes + shared_bytes + kGuardBytes;
  void* const mapped = mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  block->shared = static_cast<char*>(mapped) + kFenceBytes;
  mprotect(block->shared, mapped_bytes - kFenceBytes, PROT_READ | PROT_WRITE);
  char* const stacks = static_cast<char*>(malloc(blockDim.x * blockDim.y * kStackBytes));
  for (blockIdx.x = rank; blockIdx.x < gridDim.x; blockIdx.x += cluster) run_block(stacks);
  free(stacks);
  munmap(mapped, mapped_bytes);
  free(block);
  return nullptr;
}

template <class Tensors, class Shape>
void launch(void (*kernel)(Tensors, Shape), const int* sizes, const void* tensors,
            const void* shape) {
  if (sizes[5] != sizeof(Shape)) fail("the plan and the kernel disagree on Shape");
  static auto chosen = kernel;
  static Tensors first;
  static Shape second;
  chosen = kernel;
  memcpy(&first, tensors, sizeof(first));
  memcpy(&second, shape, sizeof(second));
  body = [] { chosen(first, second); };
  gridDim = {unsigned(sizes[0]), 1};
  blockDim = {unsigned(sizes[1]), unsigned(sizes[2])};
  shared_bytes = sizes[3];
  cluster = sizes[4];
  if (cluster > 8) fail("no more than 8 blocks can run at once");

  pthread_t ranks[8];
  pthread_barrier_init(&cluster_barrier, nullptr, cluster);
  for (size_t i = 0; i < cluster; ++i) pthread_create(ranks + i, nullptr, run_rank, (void*)i);
  for (size_t i = 0; i < cluster; ++i) pthread_join(ranks[i], nullptr);
  pthread_barrier_destroy(&cluster_barrier);
}

}  // namespace emulator
