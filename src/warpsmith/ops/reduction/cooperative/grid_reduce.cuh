// How the blocks of a crew add up their sums: through posts in global memory.
#ifndef WARPSMITH_COOPERATIVE_GRID_REDUCE_CUH
#define WARPSMITH_COOPERATIVE_GRID_REDUCE_CUH

#include "partition.cuh"
#include "../block_reduce.cuh"

// A state on its way to other blocks. Each word travels with the number of its round, so a reader
// knows it for new without a fence, which would have to wait for the last round's stores.
template <class State>
struct Post {
  static constexpr int kWords = sizeof(State) / 4;
  uint2 stamped[kWords];

  __device__ void send(State state, u32 round) {
    const auto words = __builtin_bit_cast(Words<State>, state);
    UNROLL for (int i = 0; i < kWords; ++i) ptx::publish(stamped + i, {words.at[i], round});
  }

  // It leaves the waiting to the caller, so that several reads are in flight together.
  __device__ State read(u32 round, bool& stale) const {
    Words<State> words;
    UNROLL for (int i = 0; i < kWords; ++i) {
      const uint2 seen = ptx::poll(stamped + i);
      words.at[i] = seen.x, stale |= seen.y != round;
    }
    return __builtin_bit_cast(State, words);
  }
};

// Rounds count from 1, so these zeros are no round's posts.
template <class Op>
__global__ void clear_posts(const LineTensors<Op> tensors, const i64 count) {
  const i64 word = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (word < count) reinterpret_cast<uint2*>(tensors.workspace)[word] = {};
}

// The whole block uses it, for one round.
template <class State, class T>
class CrewSums {
  static constexpr int kVector = Vec<T>::kSize;

 public:
  // A crew's rounds take turns with two boards: a block is never two rounds ahead of another. A
  // board has a row of posts from each block, and a last row for the totals.
  __device__ CrewSums(const CrewShape& shape, void* shared, void* boards, u32 crew, u32 round)
      : shape_(shape), shared_(static_cast<State*>(shared)), round_(round) {
    board_ = static_cast<Post<State>*>(boards) + (2 * crew + round % 2) * (splits() + 1) * lines();
  }

  // Posts the block's sums, given one for each element of every thread's packs.
  __device__ void send(const State (&states)[kVector], const CrewShare<T>& share, int split) const {
    const int length = share.length(), count = int(shape_.runs) * length;
    UNROLL for (int i = 0; i < kVector; ++i) {
      if (share.run < int(shape_.runs) && u32(share.at + i) < length) {
        state(share.run * length + share.at + i) = share.adds() ? states[i] : State{};
      }
    }
    __syncthreads();
    const auto own = [&](int row, int column, bool&) {
      return row * lines() + column < count ? state(row * lines() + column) : State{};
    };
    sum_down((count + lines() - 1) / lines(), lines(), own, [&](int column, State sum) {
      const int line = column + share.first_line;
      post(split, line < lines() ? line : line - lines()).send(sum, round_);
    });
    __syncthreads();
  }

  // Waits for the crew, and leaves each line's total in state(line). A small crew's blocks each add
  // up all lines. In a large one each adds up its quota, and posts the totals.
  __device__ void receive(int split) const {
    const int quota = shape_.quota;
    const bool adds_all = quota == lines();
    const int first = adds_all ? 0 : split * quota;
    const auto posted = [&](int row, int column, bool& stale) {
      return post(row, first + column).read(round_, stale);
    };
    sum_down(splits(), min(quota, lines() - first), posted, [&](int column, State sum) {
      if (adds_all) state(column) = sum;
      if (!adds_all) post(splits(), first + column).send(sum, round_);
    });
    if (!adds_all) {
      __syncthreads();  // Idle threads would crowd out the posts with their polls.
      await_each(
          threadIdx.x, lines(), kCrewThreads,
          [&](int line, bool& stale) { return post(splits(), line).read(round_, stale); },
          [&](int line, State total) { state(line) = total; });
    }
    __syncthreads();
  }

  // The gaps keep a warp's threads, which are a pack apart, in different banks.
  __device__ State& state(int index) const { return shared_[kCrewThreads + index + (index >> 5)]; }

 private:
  __device__ int lines() const { return shape_.lines; }
  __device__ int splits() const { return shape_.splits; }
  __device__ Post<State>& post(int row, int line) const { return board_[row * lines() + line]; }

  // Calls take(i, read(i, stale)) for each i of a range, once that is fresh.
  template <class Read, class Take>
  __device__ static void await_each(int first, int end, int step, Read read, Take take) {
    constexpr int kAtOnce = 4 / Post<State>::kWords;
    NO_UNROLL while (first < end) {
      State states[kAtOnce];
      bool stale = false;
      UNROLL for (int k = 0; k < kAtOnce; ++k) {
        if (first + k * step < end) states[k] = read(first + k * step, stale);
      }
      if (stale) continue;
      UNROLL for (int k = 0; k < kAtOnce; ++k, first += step) {
        if (first < end) take(first, states[k]);
      }
    }
  }

  // One thread calls take(column, sum) for each column of a table.
  template <class Read, class Take>
  __device__ void sum_down(int rows, int columns, Read read, Take take) const {
    if (columns <= 0) return;
    const int width = min(columns, kCrewThreads), members = min(kCrewThreads / width, rows);
    const int member = threadIdx.x / width;
    NO_UNROLL for (int first = 0; first < columns; first += width) {
      const int column = first + threadIdx.x % width;
      const bool live = member < members && column < columns;
      State sum;
      await_each(
          member, live ? rows : 0, members,
          [&](int row, bool& stale) { return read(row, column, stale); },
          [&](int, State state) { sum = sum + state; });
      sum = sum_tree(sum, shared_, member, members, width);
      if (live && member == 0) take(column, sum);
    }
  }

  const CrewShape& shape_;
  State* const shared_;
  const u32 round_;
  Post<State>* board_;
};

#endif
