// The backward pass through the edges. A warp has a slice of the hidden units. With h recomputed,
// a = activation(h), and dm the gradient of the maxima that the edge has won:
//   da = dm · w2          dw2 += dm ⊗ a          dh = da · activation'(h)
//   down[target] += dh    dother[source] += dh   dWp += features ⊗ dh    dfeatures += dh · Wp
// For a sum, da is the same for all edges of a node. For wide layers cuBLAS has made it.
#include "hubs.cuh"
#include "tiles.cuh"

struct Tensors {
  Inputs in;
  const void* grad;      // of the maxima (N, padded D_out), or else da (N or end − first, padded H)
  const int* winners;    // for the former
  const float* degrees;  // for a sum or a mean, whose da is that of the node's mean
  // The gradients, zeroed. Each may be null.
  float* grad_projected;     // (N, 2, padded H)
  float* grad_w2;            // (padded D_out, padded H)
  float* grad_pair_weights;  // (padded P, padded H)
  float* grad_features;      // (E, P rounded up to 4)
  void* grad_hidden;         // (end − first, padded H), for what cuBLAS or PyTorch is to do
  void* hubs;
  i64 hub_slots;
};

// Looks at one edge in each stretch, at a place that no pattern in the list is likely to follow.
template <class Index>
__global__ void find_hubs(const Tensors tensors, const Shape shape) {
  const Inputs& in = tensors.in;
  Hubs hubs(tensors.hubs, tensors.hub_slots, in, shape);
  NO_UNROLL for (u32 stretch = blockIdx.x * blockDim.x + threadIdx.x;;
                 stretch += gridDim.x * blockDim.x) {
    const i64 place =
        in.first + i64(stretch) * kSampleEvery + __umulhi(stretch * 0x9e3779b9u, kSampleEvery);
    if (place >= in.end) return;
    const Index source = static_cast<const Index*>(in.sources)[place * shape.source_stride];
    if (u64(source) < u64(in.nodes)) hubs.count(source);
  }
}

__global__ void drain_hubs(const Tensors tensors, const Shape shape) {
  Hubs hubs(tensors.hubs, tensors.hub_slots, tensors.in, shape);
  hubs.drain(tensors.grad_projected + shape.width(), 2 * shape.width());
}

// A sum over edges of x ⊗ y, where x has kBlocks blocks and y is a slice. The edges are the terms
// of these products, so both factors turn over in shared memory.
template <class T, int kBlocks>
class OuterProducts {
 public:
  struct alignas(16) Scratch {
    float x[16][16 * kBlocks + 8];
    float y[16][kSliceUnits + 8];
  };

  __device__ explicit OuterProducts(Scratch& scratch) : scratch_(scratch) {}

  __device__ void set_x(int block, int r, const Quad& quad) {
    *reinterpret_cast<Quad*>(&scratch_.x[lane_group() + 8 * r][16 * block + lane_column()]) = quad;
  }

  __device__ void add(const Tile (&y)[2]) {
    UNROLL for (int at = 0; at < 8; ++at) {
      const int b = at / 4, half = at / 2 % 2, r = at % 2;
      const float* const two = y[b].halves[half] + 2 * r;
      float* const to = &scratch_.y[lane_group() + 8 * r][16 * b + 8 * half + lane_column() / 2];
      *reinterpret_cast<uint2*>(to) = {__float_as_uint(two[0]), __float_as_uint(two[1])};
    }
    __syncwarp();
    WeightBlock<T> columns[2];
    UNROLL for (int at = 0; at < 4; ++at) {
      columns[at / 2].half[at % 2] = Mma<T>::column(read_column(scratch_.y, 8 * at + lane_group()));
    }
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      const int column = 16 * block + lane_group();
      const auto a =
          Mma<T>::rows(read_column(scratch_.x, column), read_column(scratch_.x, column + 8));
      UNROLL for (int b = 0; b < 2; ++b) sums_[block][b].add_product(a, columns[b]);
    }
    __syncwarp();
  }

  // `to` points at the lane's first unit, in row 0.
  template <bool kHopper>
  __device__ void flush(float* to, int rows, int width) const {
    UNROLL for (int at = 0; at < 4 * kBlocks; ++at) {
      const int block = at / 4, r = at / 2 % 2, b = at % 2, row = 16 * block + 8 * r + lane_group();
      if (row < rows) add_quad<kHopper>(to + row * width + 16 * b, sums_[block][b].row(r));
    }
  }

 private:
  Scratch& scratch_;
  Tile sums_[kBlocks][2];
};

template <class T>
struct OuterProducts<T, 0> {
  struct alignas(16) Scratch {};
  __device__ explicit OuterProducts(Scratch&) {}
};

// This slice's share of dh · Wp.
template <class T, int kPairBlocks, bool kHopper>
__device__ void add_feature_gradients(const Tensors& tensors, const Shape& shape, const Edge* edges,
                                      int slice, const Tile (&dh)[2]) {
  const uint4* const weights = Weights<T>(tensors.in, shape).pair_transposed;
  const typename Mma<T>::A a[2] = {dh[0].operand<T>(), dh[1].operand<T>()};
  const int pitch = (int(shape.pair_dim) + 3) / 4 * 4;
  UNROLL for (int block = 0; block < kPairBlocks; ++block) {
    Tile sums;
    UNROLL for (int b = 0; b < 2; ++b) {
      const int index = block * int(shape.hidden_blocks) + 2 * slice + b;
      sums.add_product(a[b], WeightBlock<T>::load(weights, index));
    }
    const int p = 16 * block + lane_column();
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!edges[r].exists() || p >= pitch) continue;
      add_quad<kHopper>(tensors.grad_features + i64(edges[r].row) * pitch + p, sums.row(r));
    }
  }
}

// The sums of dw2 and dWp stay in registers, in so many blocks. With 0, they are someone else's
// job.
template <class Types, int kOutBlocks, int kPairBlocks, bool kHopper, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    differentiate_runs(const Tensors tensors, const Shape shape) {
  using T = typename Types::T;
  const Inputs& in = tensors.in;
  const Walker walker(shape.slices());
  if (walker.is_idle(in)) return;
  const int width = shape.width(), slice = walker.part, unit = slice * kSliceUnits + lane_column();
  const T* const grad = static_cast<const T*>(tensors.grad);

  struct Scratch {
    typename OuterProducts<T, kOutBlocks>::Scratch out;
    typename OuterProducts<T, kPairBlocks>::Scratch pair;
  };
  Scratch& scratch = ptx::shared_memory<Scratch>()[threadIdx.x / kWarp];
  OuterProducts<T, kOutBlocks> dw2(scratch.out);
  OuterProducts<T, kPairBlocks> dpair_weights(scratch.pair);

  const auto add_to_node = [&](int node, int side, const Quad& first, const Quad& second) {
    if (node < 0) return;
    float* const to = tensors.grad_projected + (2 * i64(node) + side) * width + unit;
    add_quad<kHopper>(to, first), add_quad<kHopper>(to + 16, second);
  };
  Hubs hubs(tensors.hubs, tensors.hub_slots, in, shape);
  int target = -1;
  Quad down[2];

  walker.walk<Types>(in, shape, nullptr, [&](const Edge* edges) {
    const int slots[2] = {hubs.slot(edges[0]), hubs.slot(edges[1])};
    Tile hidden[2], dh[2];
    first_layer<Types>(in, shape, edges, slice, hidden);
    if constexpr (kOutBlocks > 0) {
      const uint4* const weights = Weights<T>(in, shape).out;
      UNROLL for (int block = 0; block < kOutBlocks; ++block) {
        Quad dm[2];
        UNROLL for (int r = 0; r < 2; ++r) {
          dm[r] = won_gradient(grad, tensors.winners, shape, edges[r], 16 * block + lane_column());
          dw2.set_x(block, r, dm[r]);
        }
        const auto a = Mma<T>::rows(dm[0], dm[1]);
        UNROLL for (int b = 0; b < 2; ++b) {
          dh[b].add_product(a, WeightBlock<T>::load(weights, (2 * slice + b) * kOutBlocks + block));
        }
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) {
        const Edge& edge = edges[r];
        const i64 row = tensors.degrees ? edge.target : edge.place - in.first;
        const bool divides = tensors.degrees && edge.exists();
        const float share = ptx::reciprocal(divides ? __ldg(tensors.degrees + row) : 1.0f);
        UNROLL for (int b = 0; b < 2; ++b) {
          const Quad da = load_four(grad + row * width + unit + 16 * b, edge.exists());
          UNROLL for (int i = 0; i < 4; ++i) dh[b].at(r, i) = share * da.at[i];
        }
      }
    }
    UNROLL for (int at = 0; at < 16; ++at) {
      const int b = at / 8, r = at / 4 % 2, i = at % 4;
      const Activated a = Types::Activation::at(hidden[b].at(r, i), shape.leak);
      hidden[b].at(r, i) = a.value;
      dh[b].at(r, i) *= a.slope;
    }

    UNROLL for (int r = 0; r < 2; ++r) {
      const Edge& edge = edges[r];
      if (tensors.grad_hidden && edge.place < in.end) {
        T* const to = static_cast<T*>(tensors.grad_hidden) + (edge.place - in.first) * width + unit;
        UNROLL for (int b = 0; b < 2; ++b) store_four(to + 16 * b, dh[b].row(r));
      }
      // Most edges of a hub win nothing, and their atomics would form a queue.
      u32 bits = 0;
      UNROLL for (int at = 0; at < 8; ++at) bits |= __float_as_uint(dh[at / 4].at(r, at % 4));
      if (!tensors.grad_projected || !edge.exists() || bits << 1 == 0) continue;
      if (slots[r] < 0) {
        add_to_node(edge.source, 1, dh[0].row(r), dh[1].row(r));
      } else {
        const int run = walker.team * kWarpRuns + lane_group();
        UNROLL for (int b = 0; b < 2; ++b) hubs.add(slots[r], run, unit + 16 * b, dh[b].row(r));
      }
      if (edge.target != target) {
        add_to_node(target, 0, down[0], down[1]);
        target = edge.target, down[0] = down[1] = {};
      }
      UNROLL for (int b = 0; b < 2; ++b) down[b] += dh[b].row(r);
    }

    if constexpr (kOutBlocks > 0) {
      if (tensors.grad_w2) dw2.add(hidden);
    }
    if constexpr (kPairBlocks > 0) {
      if (tensors.grad_pair_weights) {
        UNROLL for (int at = 0; at < 2 * kPairBlocks; ++at) {
          dpair_weights.set_x(at / 2, at % 2,
                              load_features<Types>(in, shape, edges[at % 2], at / 2));
        }
        dpair_weights.add(dh);
      }
      if (tensors.grad_features) {
        add_feature_gradients<T, kPairBlocks, kHopper>(tensors, shape, edges, slice, dh);
      }
    }
  });

  add_to_node(target, 0, down[0], down[1]);
  if constexpr (kOutBlocks > 0) {
    if (tensors.grad_w2) dw2.template flush<kHopper>(tensors.grad_w2 + unit, shape.out_dim, width);
  }
  if constexpr (kPairBlocks > 0) {
    if (float* const to = tensors.grad_pair_weights) {
      dpair_weights.template flush<kHopper>(to + unit, shape.pair_dim, width);
    }
  }
}
