// Messages straight from the inputs, for graphs so small that a launch of `project` would cost the
// host more than repeating its work costs each block.
#pragma once

#include "readout.cuh"

// Each warp takes one hidden block, and starts its loads a step ahead. Four neighbours of the nodes
// and the weights load at once if kPacked.
template <class Input, class Weight, bool kPacked>
struct Unprojected {
  // leave(block, upper, lower) gets what the warp's hidden block gives to the messages of 32 edges,
  // for one block of dimensions after another.
  template <class T, int kBlocks, class Node, class Queue, class Leave>
  __device__ static void find(const Inputs& in, const Node& node, const Queue& queue, Leave leave) {
    const Shape& shape = node.shape;
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, unit = threadIdx.x / kWarp * 16;
    float hidden[2][2][4] = {};
    first_layer<T>(in, node, queue, unit, hidden);

    Terms next;
    const auto load_w2 = [&](int block) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int d = 16 * block + 8 * half + g, units = d < int(shape.dim) ? shape.hidden : 0;
        next.columns[half] =
            load_quad<kPacked>(static_cast<const Weight*>(in.w2) + d * shape.w2.row_stride,
                               unit + 4 * t, units, shape.w2.column_stride);
      }
    };
    load_w2(0);
    UNROLL for (int at = 0; at < 16; ++at) {
      const int r = at / 4, i = at % 4;
      const float sum = hidden[r / 2][i / 2][r % 2 * 2 + i % 2];
      next.rows[r].at[i] = Hidden<T>::silu(Hidden<T>::kScale * sum);
    }
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      const Operands<T> operands(next);
      if (block + 1 < kBlocks) load_w2(block + 1);
      float messages[2][2][4] = {};
      operands.add_to(messages);
      leave(block, messages[0], messages[1]);
    }
  }

 private:
  // What a lane has of 16 terms, for 32 rows and 16 columns.
  struct Terms {
    Quad rows[4], columns[2];
  };

  template <class T>
  struct Operands {
    typename Mma<T>::A a[2];
    typename Mma<T>::B b[2];

    __device__ Operands(const Terms& terms) {
      UNROLL for (int i = 0; i < 2; ++i) {
        a[i] = Mma<T>::rows(terms.rows[2 * i], terms.rows[2 * i + 1]);
        b[i] = Mma<T>::column(terms.columns[i]);
      }
    }

    __device__ void add_to(float (&sums)[2][2][4]) const {
      UNROLL for (int at = 0; at < 4; ++at) {
        Mma<T>::multiply(sums[at / 2][at % 2], a[at / 2], b[at % 2]);
      }
    }
  };

  template <class T, class Node, class Queue>
  __device__ static void first_layer(const Inputs& in, const Node& node, const Queue& queue,
                                     int unit, float (&hidden)[2][2][4]) {
    const Shape& shape = node.shape;
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, dim = shape.dim;
    const i64 w1_stride = kPacked ? 1 : shape.w1.column_stride;
    const Input* const graph =
        static_cast<const Input*>(in.nodes) + node.graph * shape.node_graph_stride;
    int edges[4];
    UNROLL for (int r = 0; r < 4; ++r) edges[r] = queue.edge(r);
    const auto features = [&](u32 j, int first) {
      return load_quad<kPacked>(graph + j * shape.node.row_stride, first + 4 * t, dim,
                                shape.node.column_stride);
    };
    const auto unit_of = [&](int half) { return unit + Hidden<float>::column(0, half, g); };
    // Of w1's columns for node i, node j or the pair.
    const auto weights = [&](int half, int side, int first, int size) {
      const Weight* const row =
          static_cast<const Weight*>(in.w1) + unit_of(half) * shape.w1.row_stride;
      return load_quad<kPacked>(row + side * dim * w1_stride, first + 4 * t,
                                unit_of(half) < int(shape.hidden) ? size : 0, w1_stride);
    };

    // Node i's part is the same for every edge, and so is no work for the tensor cores.
    float own[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      own[half] = shape.b1.load(in.b1, 0, unit_of(half), t == 0 && unit_of(half) < shape.hidden);
    }
    Terms next, pairs;
    Quad next_self, next_own[2];
    const auto load_nodes = [&](int first) {
      next_self = features(node.i, first);
      UNROLL for (int r = 0; r < 4; ++r) next.rows[r] = features(edges[r], first);
      UNROLL for (int half = 0; half < 2; ++half) {
        next_own[half] = weights(half, 0, first, dim);
        next.columns[half] = weights(half, 1, first, dim);
      }
    };
    load_nodes(0);
    NO_UNROLL for (int first = 0; first < int(shape.pair_dim); first += 16) {
      UNROLL for (int r = 0; r < 4; ++r) pairs.rows[r] = node.pair(edges[r], first / 16);
      UNROLL for (int half = 0; half < 2; ++half) {
        pairs.columns[half] = weights(half, 2, first, shape.pair_dim);
      }
      Operands<T>(pairs).add_to(hidden);
    }
    NO_UNROLL for (int first = 0; first < dim; first += 16) {
      UNROLL for (int at = 0; at < 8; ++at) {
        own[at / 4] = fmaf(next_own[at / 4].at[at % 4], next_self.at[at % 4], own[at / 4]);
      }
      const Operands<T> operands(next);
      load_nodes(first + 16);
      __syncwarp();  // Keeps the compiler from putting off the loads.
      operands.add_to(hidden);
    }

    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = warp_reduce(own[half], Sum{}, 1, 4);
      UNROLL for (int i = 0; i < 2; ++i) {
        const float of_column = __shfl_sync(kAllLanes, sum, 4 * (2 * t + i));
        UNROLL for (int r = 0; r < 4; ++r) hidden[r / 2][half][r % 2 * 2 + i] += of_column;
      }
    }
  }
};
