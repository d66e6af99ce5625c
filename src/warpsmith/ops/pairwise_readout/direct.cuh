// Messages straight from the inputs, for graphs so small that a launch of `project` would cost the
// host more than repeating its work costs each block.
#ifndef WARPSMITH_DIRECT_CUH
#define WARPSMITH_DIRECT_CUH

#include "readout.cuh"

// Four neighbours of the nodes and the weights load at once if kPacked.
template <class Input, class Weight, bool kPacked>
struct Direct {
  static constexpr int kStep = 2;  // hidden blocks for each warp

  // Adds what this warp's hidden blocks give to the messages of 32 edges, in all dimensions.
  template <class T, int kBlocks, class Node, class Queue>
  __device__ static void add(const Inputs& in, const Node& node, const Queue& queue,
                             float (&messages)[2][kBlocks][2][4]) {
    const Shape& shape = node.shape;
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    const int unit = threadIdx.x / kWarp * 16 * kStep, dim = shape.dim, units = shape.hidden;
    const auto features = [&](i64 j, int block) {
      const Input* const row = static_cast<const Input*>(in.nodes) +
                               node.graph * shape.node_graph_stride + j * shape.node.row_stride;
      return load_quad<kPacked>(row, 16 * block + 4 * t, dim, shape.node.column_stride);
    };
    int edges[4];
    UNROLL for (int r = 0; r < 4; ++r) edges[r] = queue.edge(r);
    Quad bias[kStep];
    UNROLL for (int step = 0; step < kStep; ++step) {
      bias[step] = load_quad<false>(static_cast<const Weight*>(in.b1), unit + 16 * step + 4 * t,
                                    units, shape.b1.column_stride);
    }

    float own[1][kStep][2][4] = {}, hidden[2][kStep][2][4] = {};
    constexpr int kBatch = kPacked ? 3 : 1;
    add_terms<T, kBatch>(own, in, shape, unit, 0, dim,
                         [&](int, int block) { return features(node.i, block); });
    add_terms<T, kBatch>(hidden, in, shape, unit, dim, dim,
                         [&](int r, int block) { return features(edges[r], block); });
    add_terms<T, 1>(hidden, in, shape, unit, 2 * dim, shape.pair_dim,
                    [&](int r, int block) { return node.pair(edges[r], block); });

    Quad activations[kStep][4];
    UNROLL for (int at = 0; at < kStep * 16; ++at) {
      const int step = at / 16, r = at / 4 % 4, i = at % 4;
      const float sum = own[0][step][i / 2][i % 2] + bias[step].at[i] +
                        hidden[r / 2][step][i / 2][r % 2 * 2 + i % 2];
      activations[step][r].at[i] = Hidden<T>::silu(Hidden<T>::kScale * sum);
    }
    NO_UNROLL for (int step = 0; step < kStep; ++step) {
      Quad w2[2 * kBlocks];
      UNROLL for (int part = 0; part < 2 * kBlocks; ++part) {
        const int d = 8 * part + g;
        w2[part] = load_quad<kPacked>(static_cast<const Weight*>(in.w2) + d * shape.w2.row_stride,
                                      unit + 16 * step + 4 * t, d < dim ? units : 0,
                                      shape.w2.column_stride);
      }
      __syncwarp();
      const auto row = [&](int r) { return step ? activations[1][r] : activations[0][r]; };
      const typename Mma<T>::A a[] = {Mma<T>::rows(row(0), row(1)), Mma<T>::rows(row(2), row(3))};
      UNROLL for (int part = 0; part < 2 * kBlocks; ++part) {
        const auto b = Mma<T>::column(w2[part]);
        UNROLL for (int m = 0; m < 2; ++m) {
          Mma<T>::multiply(messages[m][part / 2][part % 2], a[m], b);
        }
      }
    }
  }

 private:
  // Adds the product of `size` columns of w1, from `first` on, with the rows that load(r, block)
  // gives. The loads of kBatch blocks overlap, and those past the end give zeros.
  template <class T, int kBatch, int kRows, class Load>
  __device__ static void add_terms(float (&sums)[kRows][kStep][2][4], const Inputs& in,
                                   const Shape& shape, int unit, int first, int size, Load load) {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    const Weight* const w1 = static_cast<const Weight*>(in.w1) + first * shape.w1.column_stride;
    NO_UNROLL for (int block = 0; 16 * block < size; block += kBatch) {
      Quad rows[kBatch][2 * kRows], columns[kBatch][2 * kStep];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        UNROLL for (int r = 0; r < 2 * kRows; ++r) rows[i][r] = load(r, block + i);
        UNROLL for (int part = 0; part < 2 * kStep; ++part) {
          const int h = unit + part / 2 * 16 + g / 2 * 4 + part % 2 * 2 + g % 2;
          columns[i][part] =
              load_quad<kPacked>(w1 + h * shape.w1.row_stride, 16 * (block + i) + 4 * t,
                                 h < int(shape.hidden) ? size : 0, shape.w1.column_stride);
        }
      }
      __syncwarp();  // Keeps the compiler from spreading out the loads, which would wait in turn.
      UNROLL for (int at = 0; at < kBatch * 2 * kStep; ++at) {
        const int i = at / (2 * kStep), part = at % (2 * kStep);
        const auto b = Mma<T>::column(columns[i][part]);
        UNROLL for (int m = 0; m < kRows; ++m) {
          Mma<T>::multiply(sums[m][part / 2][part % 2],
                           Mma<T>::rows(rows[i][2 * m], rows[i][2 * m + 1]), b);
        }
      }
    }
  }
};

#endif
