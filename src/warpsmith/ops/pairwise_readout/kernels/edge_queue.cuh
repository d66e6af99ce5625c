// Turns a node's row of the mask into full tiles of live edges, in rising order of j.
#pragma once

#include "../../device/warp.cuh"

constexpr int kQueueEdges = 512;  // a ring, for each warp, in shared memory

template <class Mask, int kTileEdges = 32>
class EdgeQueue {
  static constexpr int kScanned = 8;  // mask entries that a lane has in flight
  static_assert(kScanned * kWarp + kTileEdges <= kQueueEdges);

 public:
  // A null `mask` keeps every edge.
  __device__ EdgeQueue(int* ring, const Mask* mask, i64 stride, int nodes)
      : ring_(ring), mask_(mask), stride_(stride), nodes_(nodes) {}

  // Moves on to the next tile, and returns how many edges it has. found(j) sees each new edge.
  template <class Found>
  __device__ int next_tile(Found found) {
    head_ += size_;
    if (tail_ - head_ < kTileEdges && scanned_ < nodes_) {
      const int old_tail = tail_;
      __syncwarp();
      do scan();
      while (tail_ - head_ < kTileEdges && scanned_ < nodes_);
      __syncwarp();
      NO_UNROLL for (int at = old_tail + threadIdx.x % kWarp; at < tail_; at += kWarp) {
        found(ring_[u32(at) % kQueueEdges]);
      }
    }
    return size_ = min(tail_ - head_, kTileEdges);
  }

  // The edge in the lane's r-th row. Rows past the tile's end repeat its last edge, which changes
  // no maximum.
  __device__ int edge(int r) const {
    const int row = 8 * r + threadIdx.x % kWarp / 4;
    return ring_[u32(head_ + min(row, size_ - 1)) % kQueueEdges];
  }

  __device__ bool found_any() const { return tail_ > 0; }

 private:
  __device__ void scan() {
    const int lane = threadIdx.x % kWarp, first = scanned_ + lane, left = nodes_ - first;
    Mask entries[kScanned] = {};
    const Mask* entry = mask_ + first * stride_;
    UNROLL for (int i = 0; i < kScanned; ++i, entry += kWarp * stride_) {
      if (mask_ && i * kWarp < left) entries[i] = *entry;
    }
    const float least = mask_ ? 0.5f : 0.0f;
    UNROLL for (int i = 0; i < kScanned; ++i) {
      const bool live = (to_float(entries[i]) >= least) & (i * kWarp < left);
      const u32 live_lanes = __ballot_sync(kAllLanes, live);
      const u32 at = u32(tail_ + __popc(live_lanes & ((1u << lane) - 1))) % kQueueEdges;
      if (live) ring_[at] = first + i * kWarp;
      tail_ += __popc(live_lanes);
    }
    scanned_ += kScanned * kWarp;
  }

  int* const ring_;
  const Mask* const mask_;
  const i64 stride_;
  const int nodes_;
  int scanned_ = 0, head_ = 0, tail_ = 0, size_ = 0;
};
