// Nodes that send on very many edges. Added into one row of float32, their gradients would form a
// queue, and the late ones would be rounded away. So a sample of the edges finds these hubs, and
// each gets a slot of several rows in float64.
#pragma once

#include "edges.cuh"

constexpr int kSampleEvery = 64, kHubSamples = 128, kHubCopies = 32;

class Hubs {
 public:
  // `memory` is zeroed, or null if there are no slots.
  __device__ Hubs(void* memory, i64 slots, const Inputs& in, const Shape& shape)
      : slots_(slots), width_(shape.width()), sums_(static_cast<double*>(memory)) {
    slot_of_ = reinterpret_cast<int*>(sums_ + slots * kHubCopies * width_);
    samples_ = slot_of_ + in.nodes, taken_ = samples_ + in.nodes, nodes_ = taken_ + 1;
  }

  __device__ void count(int node) {
    if (atomicAdd(samples_ + node, 1) != kHubSamples - 1) return;
    if (const int slot = atomicAdd(taken_, 1); slot < slots_) {
      nodes_[slot] = node, slot_of_[node] = slot + 1;
    }
  }

  // Negative unless the edge's source is a hub.
  __device__ int slot(const Edge& edge) const {
    return slots_ && edge.exists() ? __ldg(slot_of_ + edge.source) - 1 : -1;
  }

  __device__ void add(int slot, int run, int unit, const Quad& quad) {
    double* const to = row(slot, run % kHubCopies);
    UNROLL for (int i = 0; i < 4; ++i)
        atomicAdd(to + transposed_place(unit, i), double(quad.at[i]));
  }

  // Moves the slots' sums to the rows of `to`, a block for each. Later chunks start from zero.
  __device__ void drain(float* to, int pitch) {
    NO_UNROLL for (int slot = blockIdx.x; slot < min(*taken_, slots_); slot += gridDim.x) {
      NO_UNROLL for (int h = threadIdx.x; h < width_; h += blockDim.x) {
        double* const column = row(slot, 0) + transposed_place(h - h % 4, h % 4);
        double sum = 0.0;
        UNROLL for (int copy = 0; copy < kHubCopies; ++copy) sum += column[copy * width_];
        UNROLL for (int copy = 0; copy < kHubCopies; ++copy) column[copy * width_] = 0.0;
        to[i64(nodes_[slot]) * pitch + h] += sum;
      }
    }
  }

 private:
  __device__ double* row(i64 slot, int copy) { return sums_ + (slot * kHubCopies + copy) * width_; }

  const int slots_, width_;
  double* const sums_;
  int *slot_of_, *samples_, *taken_, *nodes_;
};
