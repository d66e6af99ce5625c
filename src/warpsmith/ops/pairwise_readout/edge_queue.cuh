// Turns a node's row of the mask into full tiles of live edges, in rising order of j.
#ifndef WARPSMITH_EDGE_QUEUE_CUH
#define WARPSMITH_EDGE_QUEUE_CUH

#include "../core/warp.cuh"

constexpr int kTileEdges = 32;
constexpr int kQueueEdges = 512;  // a ring, for each warp, in shared memory

template <class Mask>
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
    __syncwarp();
    while (tail_ - head_ < kTileEdges && scanned_ < nodes_) scan(found);
    __syncwarp();
    return size_ = min(tail_ - head_, kTileEdges);
  }

  // Rows past the tile's end repeat its last edge, which changes no maximum.
  __device__ int edge(int row) const {
    return ring_[u32(head_ + min(row, size_ - 1)) % kQueueEdges];
  }

  __device__ bool found_any() const { return tail_ > 0; }

 private:
  template <class Found>
  __device__ void scan(Found found) {
    const int lane = threadIdx.x % kWarp;
    Mask entries[kScanned] = {};
    UNROLL for (int i = 0; i < kScanned; ++i) {
      const int j = scanned_ + i * kWarp + lane;
      if (mask_ && j < nodes_) entries[i] = mask_[j * stride_];
    }
    UNROLL for (int i = 0; i < kScanned; ++i) {
      const int j = scanned_ + i * kWarp + lane;
      const bool live = mask_ ? to_float(entries[i]) >= 0.5f : j < nodes_;
      const u32 live_lanes = __ballot_sync(kAllLanes, live);
      if (live) {
        ring_[u32(tail_ + __popc(live_lanes & ((1u << lane) - 1))) % kQueueEdges] = j;
        found(j);
      }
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

#endif
