// An all-reduce among the blocks of a group, through flagged slots in global memory. An epoch is
// one such exchange: a group has one for each panel that it takes.
#pragma once

#include "partition.cuh"
#include "../block_reduce.cuh"

// A state on its way to other blocks. Each word is flagged with the number of its epoch, so a
// reader knows it for new without a fence, which would have to wait for the last epoch's stores.
template <class State>
struct FlaggedSlot {
  static constexpr int kWords = sizeof(State) / 4;
  uint2 flagged[kWords];

  __device__ void send(State state, u32 epoch) {
    const auto words = to_words(state);
    UNROLL for (int i = 0; i < kWords; ++i) ptx::publish(flagged + i, {words.at[i], epoch});
  }

  // It leaves the waiting to the caller, so that several reads are in flight together.
  __device__ State read(u32 epoch, bool& stale) const {
    Words<State> words;
    UNROLL for (int i = 0; i < kWords; ++i) {
      const uint2 seen = ptx::poll(flagged + i);
      words.at[i] = seen.x, stale |= seen.y != epoch;
    }
    return __builtin_bit_cast(State, words);
  }
};

// Epochs count from 1, so a zeroed slot is stale in all of them.
template <class Op>
__global__ void clear_slots(const LineTensors<Op> tensors, const i64 count) {
  const i64 word = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (word < count) reinterpret_cast<uint2*>(tensors.workspace)[word] = {};
}

// The whole block uses it, for one epoch.
template <class Op>
class GridReduce {
  using State = typename Op::State;
  static constexpr int kVecSize = kVecSizeOf<Op>;

 public:
  // A group's epochs alternate between two tables: no block is two epochs ahead of another. A
  // table has a row of slots for each block, and a last row for the totals.
  __device__ GridReduce(const CooperativeShape<Op>& shape, void* shared, void* workspace, u32 group,
                        u32 epoch)
      : shape_(shape), shared_(static_cast<State*>(shared)), epoch_(epoch) {
    slots_ = static_cast<FlaggedSlot<State>*>(workspace) +
             (2 * group + epoch % 2) * (splits() + 1) * lines();
  }

  // Sends the block's sums, given one for each element of every thread's vectors.
  __device__ void send(const State (&states)[kVecSize], const Partition<Op>& share,
                       int split) const {
    const int length = share.length(), count = int(shape_.runs) * length;
    UNROLL for (int i = 0; i < kVecSize; ++i) {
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
      slot(split, line < lines() ? line : line - lines()).send(sum, epoch_);
    });
    __syncthreads();
  }

  // Waits for the group, and leaves each line's total in state(line). A small group's blocks each
  // add up all lines. In a large one each adds up its quota, and sends the totals.
  __device__ void receive(int split) const {
    const int quota = shape_.quota;
    const bool adds_all = quota == lines();
    const int first = adds_all ? 0 : split * quota;
    const auto received = [&](int row, int column, bool& stale) {
      return slot(row, first + column).read(epoch_, stale);
    };
    sum_down(splits(), min(quota, lines() - first), received, [&](int column, State sum) {
      if (adds_all) state(column) = sum;
      if (!adds_all) slot(splits(), first + column).send(sum, epoch_);
    });
    if (!adds_all) {
      __syncthreads();  // Idle threads would delay those stores with their polls.
      await_each(
          threadIdx.x, lines(), kCooperativeBlock,
          [&](int line, bool& stale) { return slot(splits(), line).read(epoch_, stale); },
          [&](int line, State total) { state(line) = total; });
    }
    __syncthreads();
  }

  // For a panel of one line, of which each thread has one state.
  __device__ void send_row(State state, int split) const {
    state = sum_row(state, shared_);
    if (threadIdx.x == 0) slot(split, 0).send(state, epoch_);
  }

  // The two sums have their own shared memory, so the barrier in each guards the other's.
  __device__ State receive_row() const {
    State sum = {};
    await_each(
        threadIdx.x, splits(), kCooperativeBlock,
        [&](int row, bool& stale) { return slot(row, 0).read(epoch_, stale); },
        [&](int, State state) { sum = sum + state; });
    return sum_row(sum, shared_ + kWarp);
  }

  // The gaps keep a warp's threads, which are a vector apart, in different banks.
  __device__ State& state(int index) const {
    return shared_[kCooperativeBlock + index + (index >> 5)];
  }

 private:
  __device__ int lines() const { return shape_.lines; }
  __device__ int splits() const { return shape_.splits; }
  __device__ FlaggedSlot<State>& slot(int row, int line) const {
    return slots_[row * lines() + line];
  }

  // Calls take(i, read(i, stale)) for each i of a range, once that is fresh.
  template <class Read, class Take>
  __device__ static void await_each(int first, int end, int step, Read read, Take take) {
    constexpr int kAtOnce = (4 + FlaggedSlot<State>::kWords - 1) / FlaggedSlot<State>::kWords;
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
    const int width = min(columns, kCooperativeBlock),
              line_threads = min(kCooperativeBlock / width, rows);
    const int line_thread = threadIdx.x / width;
    NO_UNROLL for (int first = 0; first < columns; first += width) {
      const int column = first + threadIdx.x % width;
      const bool live = line_thread < line_threads && column < columns;
      State sum = {};
      await_each(
          line_thread, live ? rows : 0, line_threads,
          [&](int row, bool& stale) { return read(row, column, stale); },
          [&](int, State state) { sum = sum + state; });
      sum = sum_tree(sum, shared_, line_thread, line_threads, width);
      if (live && line_thread == 0) take(column, sum);
    }
  }

  const CooperativeShape<Op>& shape_;
  State* const shared_;
  const u32 epoch_;
  FlaggedSlot<State>* slots_;
};
