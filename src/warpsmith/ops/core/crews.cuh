// The kernel that reduces and maps lines too long for a block or a cluster, and reads them once.
//
// A crew of `splits` blocks takes one panel of whole lines after another, a tile for each block
// and a line for each slot. The blocks wait for each other's sums, so all must run at once.
#ifndef WARPSMITH_CREWS_CUH
#define WARPSMITH_CREWS_CUH

#include "held_tile.cuh"
#include "staged.cuh"

struct CrewShape {
  StagedShape tile;
  i64 period;  // of a HeldTile
  i64 quota;   // how many of a panel's lines one block adds up
};

// A state on its way to other blocks. Each word travels with the number of its round, so a reader
// knows it for new without a fence, which would have to wait for the last tile's stores.
template <class State>
struct Post {
  static constexpr int kWords = sizeof(State) / 4;
  uint2 stamped[kWords];

  __device__ void send(State state, u32 round) {
    const auto words = __builtin_bit_cast(Words<State>, state);
    UNROLL for (int i = 0; i < kWords; ++i) ptx::publish(stamped + i, {words.at[i], round});
  }

  __device__ State await(u32 round) const {
    Words<State> words;
    for (bool stale = true; stale;) {
      stale = false;
      UNROLL for (int i = 0; i < kWords; ++i) {
        const uint2 seen = ptx::poll(stamped + i);
        words.at[i] = seen.x, stale |= seen.y != round;
      }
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

// The posts of one crew in one round: a row from each block, and a last row for the totals.
template <class State>
struct Board {
  Post<State>* posts;
  int splits, slots;
  u32 round;

  __device__ void send(int row, int line, State state) const {
    posts[row * slots + line].send(state, round);
  }

  __device__ State await(int row, int line) const { return posts[row * slots + line].await(round); }

  // Thread i < count gets the sum of all blocks' states of line first + i. The whole block calls
  // it.
  __device__ State sum(int first, int count, State* shared) const {
    const int reader = block_thread() / count, readers = min(block_threads() / count, splits);
    State total;
    NO_UNROLL for (int row = reader; reader < readers && row < splits; row += readers) {
      total = total + await(row, first + block_thread() % count);
    }
    return sum_tree(total, shared, reader, readers, count);
  }
};

template <class Op, bool kRows, int kPacks>
__global__ void __launch_bounds__(512, 1)
    in_crews(const LineTensors<Op> tensors, const CrewShape shape) {
  using Tile = StagedTile<Op, kRows>;
  using State = typename Op::State;
  const int splits = shape.tile.splits, slots = Tile::slots(), quota = shape.quota;
  const u32 crews = gridDim.x / splits, crew = blockIdx.x % crews, split = blockIdx.x / crews;
  const u32 across = shape.tile.boxes[kInner], panels = across * u32(shape.tile.boxes[kOuter]);
  const auto tile_of = [&](u32 panel) {
    return Tile(tensors, shape.tile, panel % across, split, panel / across);
  };
  State* const shared = staged_states<State>(shape.tile);
  const int thread = block_thread();

  tile_of(crew).start_loading();
  NO_UNROLL for (u32 panel = crew, round = 1; panel < panels; panel += crews, ++round) {
    HeldTile<Op, kRows, kPacks> tile(tile_of(panel), shape.period);
    // Rounds take turns with two boards: a block is never two rounds ahead of another.
    auto* const posts = reinterpret_cast<Post<State>*>(tensors.workspace);
    const Board<State> board = {posts + (2 * crew + round % 2) * (splits + 1) * slots, splits,
                                slots, round};
    tile.await_load();
    State own;
    if (Tile::slot() < tile.lines()) tile.add_to(own, Tile::slot());
    own = sum_line<false, Tile>(own, shape.tile);
    if (Tile::member() == 0) board.send(split, Tile::slot(), own);
    tile.hold();
    __syncthreads();

    // A small crew's blocks each add up all lines. In a large one each adds up its quota, and posts
    // the totals. A post queues behind the loads in flight, so half of them go before each wait.
    const bool more = panel + crews < panels;
    const bool early = quota == slots || thread >= block_threads() / 2;
    if (more && early) tile_of(panel + crews).start_loading();
    const int first = quota == slots ? 0 : split * quota, count = min(quota, slots - first);
    State total = count > 0 ? board.sum(first, count, shared) : State{};
    if (quota < slots) {
      if (thread < count) board.send(splits, first + thread, total);
      __syncthreads();
      if (more && !early) tile_of(panel + crews).start_loading();
      if (thread < slots) total = board.await(splits, thread);
    }
    if (thread < slots) shared[thread] = total;
    __syncthreads();
    tile.store(shared);
  }
}

#endif
