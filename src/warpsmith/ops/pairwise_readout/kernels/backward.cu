// The readout's backward pass through its edges. Only the winner of each (node, dimension) carries
// gradient, so the work is B·N·D items whatever the graph. With g the item's gradient, j its edge
// and h = own[i] + other[j] + pair[i, j] · Wp recomputed:
//   dh = g · w2[d] · silu'(h)      dw2[d] += g · silu(h)      dWp += dh ⊗ pair[i, j]
//   down[i] += dh                  dother[j] += dh            dpair[i, j] += dh · Wp
#include "readout.cuh"

constexpr int kMostWarps = 6;

struct Tensors {
  Inputs in;
  const int* winners;        // (B·N, D), -1 where a node has no edge
  const float* grad_pooled;  // (B·N, D)
  float* grad_projected;     // (copies, B·N, 2, padded H), zeroed: down, then dother
  float* grad_weights;  // (partials, D + splits · P, padded H), zeroed: dw2, then each split's dWp
  void* grad_pair_feats;  // zeroed, or null if unwanted
};

struct BackwardShape {
  i64 parts;   // runs of nodes
  i64 splits;  // blocks for each part, which share its tiles of 16 dimensions
  // Parts share partials and splits share a copy, unless the order of the additions must be fixed.
  i64 partials, deterministic;
  i64 items_at;  // bytes into the workspace
  Shape readout;
};

// (B·N, D, padded P): each item's part of dpair.
__device__ inline float* item_pairs(const Tensors& tensors, const BackwardShape& sizes) {
  return reinterpret_cast<float*>(tensors.in.workspace + sizes.items_at);
}

__device__ inline uint4* transposed_weights(const Tensors& tensors, const Shape& shape) {
  return reinterpret_cast<uint4*>(tensors.in.workspace + shape.scratch_at) + threadIdx.x % kWarp;
}

// Lays out Wp for dh · Wp, a warp for each block.
template <class T>
__global__ void transpose_pair_weights(const Tensors tensors, const BackwardShape sizes) {
  const Shape& shape = sizes.readout;
  const int h = Hidden<T>::unit(blockIdx.x / shape.pair_blocks, threadIdx.x % 4);
  WeightBlock<T> block;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int p = blockIdx.x % shape.pair_blocks * 16 + 8 * half + threadIdx.x / 4;
    Quad quad;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (p < shape.pair_dim && h + i < shape.hidden) {
        quad.at[i] = shape.w1.load(tensors.in.w1, h + i, 2 * shape.dim + p);
      }
    }
    block.half[half] = Mma<T>::column(quad);
  }
  block.store(transposed_weights(tensors, shape), blockIdx.x);
}

// dWp sums over the items, so its factors turn over in shared memory.
struct alignas(16) WarpScratch {
  float dh[16][40];
  float pairs[16][24];
  float dpairs[2][8][kWarp];  // two, so that one barrier a step is enough
};

// A warp's items: 16 dimensions of one node after another, in 32 hidden units. A lane has the rows
// g and g + 8, and four units of each of two blocks. The sums over nodes stay in registers; dWp's
// only if there is one block of features.
template <class T, bool kFewFeatures, bool kHopper>
class ItemTile {
  using Units = Hidden<T>;

 public:
  __device__ ItemTile(const Tensors& tensors, const Shape& shape, WarpScratch& scratch, int first_d,
                      int first_block, float* partial, float* pair_partial)
      : tensors_(tensors),
        shape_(shape),
        scratch_(scratch),
        first_d_(first_d),
        first_block_(first_block),
        partial_(partial),
        pair_partial_(pair_partial) {
    for_each_element([&](int b, int r, int i) {
      const bool inside = dimension(r) < shape.dim && unit(b) + i < shape.hidden;
      w2_[b][r].at[i] = inside ? shape.w2.load(tensors.in.w2, dimension(r), unit(b) + i) : 0.0f;
    });
  }

  __device__ int dimension(int r) const { return first_d_ + g_ + 8 * r; }

  // dh, and all that follows from it but for the pair features. `gradients` are the graph's.
  template <class Node>
  __device__ void through_activation(const Node& node, const int (&j)[2], const float (&grad)[2],
                                     float* gradients) {
    float hidden[2][2][4];
    UNROLL for (int b = 0; b < 2; ++b) {
      const auto own = Vec<float>::load(node.own + unit(b));
      UNROLL for (int r = 0; r < 2; ++r) {
        const auto other = Vec<float>::load(node.other(max(j[r], 0)) + unit(b));
        UNROLL for (int i = 0; i < 4; ++i) {
          hidden[b][i / 2][2 * r + i % 2] = j[r] < 0 ? 0.0f : own[i] + other[i];
        }
      }
    }
    const uint4* const weights = reinterpret_cast<const uint4*>(tensors_.in.workspace) + lane_;
    NO_UNROLL for (int block = 0; block < pair_blocks(); ++block) {
      UNROLL for (int r = 0; r < 2; ++r) pairs_[r] = node.pair(j[r], block);
      const auto a = Mma<T>::rows(pairs_[0], pairs_[1]);
      UNROLL for (int b = 0; b < 2; ++b) {
        const auto w = WeightBlock<T>::load(weights, (first_block_ + b) * pair_blocks() + block);
        Mma<T>::multiply(hidden[b][0], a, w.half[0]);
        Mma<T>::multiply(hidden[b][1], a, w.half[1]);
      }
    }

    for_each_element([&](int b, int r, int i) {
      const float scaled = hidden[b][i / 2][2 * r + i % 2];
      const float sigmoid = Units::sigmoid(scaled), silu = scaled / Units::kScale * sigmoid;
      dw2_[b][r].at[i] += grad[r] * silu;
      dh_[b][r].at[i] = grad[r] * w2_[b][r].at[i] * (sigmoid + silu * (1.0f - sigmoid));
    });
    __syncwarp();
    UNROLL for (int b = 0; b < 2; ++b) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (j[r] >= 0)
          add_quad<kHopper>(gradients + (2 * i64(j[r]) + 1) * width() + unit(b), dh_[b][r]);
        *reinterpret_cast<Quad*>(&scratch_.dh[g_ + 8 * r][Units::unit(b, t_)]) = dh_[b][r];
      }
    }
    __syncwarp();
    float down[4];
    UNROLL for (int n = 0; n < 4; ++n) {
      const Quad column = read_column(scratch_.dh, 8 * n + g_);
      down[n] = (column.at[0] + column.at[1]) + (column.at[2] + column.at[3]);
      dh_columns_[n] = column;
    }
    using Items = Fold<4, 1, 4>;
    Items::reduce(down, lane_);
    atomicAdd(gradients + 2 * node.i * width() + first_block_ * 16 + 8 * Items::first(lane_) + g_,
              down[0]);
  }

  template <class Node>
  __device__ void add_pair_weight_gradient(const Node& node, const int (&j)[2], int block) {
    __syncwarp();
    UNROLL for (int r = 0; r < 2; ++r) {
      *reinterpret_cast<Quad*>(&scratch_.pairs[g_ + 8 * r][4 * t_]) =
          kFewFeatures ? pairs_[r] : node.pair(j[r], block);
    }
    __syncwarp();
    const auto a =
        Mma<T>::rows(read_column(scratch_.pairs, g_), read_column(scratch_.pairs, g_ + 8));
    UNROLL for (int n = 0; n < 4; ++n) {
      Mma<T>::multiply(dpair_weight_[n], a, Mma<T>::column(dh_columns_[n]));
    }
    if constexpr (!kFewFeatures) flush_pair_weight_gradient(block);
  }

  // This warp's share of dh · Wp.
  __device__ void pair_gradients(int block, float (&to)[8][kWarp]) const {
    float sums[2][4] = {};
    UNROLL for (int b = 0; b < 2; ++b) {
      const auto a = Mma<T>::rows(dh_[b][0], dh_[b][1]);
      const auto w = WeightBlock<T>::load(transposed_weights(tensors_, shape_),
                                          (first_block_ + b) * pair_blocks() + block);
      Mma<T>::multiply(sums[0], a, w.half[0]);
      Mma<T>::multiply(sums[1], a, w.half[1]);
    }
    UNROLL for (int k = 0; k < 8; ++k) to[k][lane_] = sums[k / 4][k % 4];
  }

  __device__ void flush() {
    if constexpr (kFewFeatures) flush_pair_weight_gradient(0);
    UNROLL for (int at = 0; at < 4; ++at) {
      const int b = at / 2, r = at % 2;
      if (dimension(r) < shape_.dim)
        add_quad<kHopper>(partial_ + i64(dimension(r)) * width() + unit(b), dw2_[b][r]);
    }
  }

  __device__ int pair_blocks() const { return kFewFeatures ? 1 : shape_.pair_blocks; }

 private:
  __device__ int width() const { return int(shape_.hidden_blocks) * 16; }
  __device__ int unit(int b) const { return first_block_ * 16 + Units::unit(b, t_); }

  template <class Visit>
  __device__ static void for_each_element(Visit visit) {
    UNROLL for (int at = 0; at < 16; ++at) visit(at / 8, at / 4 % 2, at % 4);
  }

  __device__ void flush_pair_weight_gradient(int block) {
    UNROLL for (int at = 0; at < 16; ++at) {
      const int n = at / 4, p = block * 16 + g_ + at % 4 / 2 * 8;
      const int h = first_block_ * 16 + 8 * n + 2 * t_ + at % 2;
      if (p < shape_.pair_dim)
        atomicAdd(pair_partial_ + i64(p) * width() + h, dpair_weight_[n][at % 4]);
      dpair_weight_[n][at % 4] = 0.0f;
    }
  }

  const Tensors& tensors_;
  const Shape& shape_;
  WarpScratch& scratch_;
  const int lane_ = threadIdx.x % kWarp, g_ = lane_ / 4, t_ = lane_ % 4;
  const int first_d_, first_block_;
  float *const partial_, *const pair_partial_;
  Quad w2_[2][2], dw2_[2][2], dh_[2][2];  // [block][row]
  Quad pairs_[2], dh_columns_[4];
  float dpair_weight_[4][4] = {};
};

// A block takes 16 dimensions at a time of a run of nodes, and its warps share the hidden units.
template <class T, class Pair, bool kPacked, bool kFewFeatures, bool kHopper>
__global__ void __launch_bounds__(kMostWarps* kWarp, 2)
    edge_gradients(const Tensors tensors, const BackwardShape sizes) {
  const Shape& shape = sizes.readout;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int dim = shape.dim, splits = sizes.splits, split = blockIdx.x % splits;
  const i64 part = blockIdx.x / splits, all_nodes = shape.graphs * shape.nodes;
  const i64 width = shape.hidden_blocks * 16;

  // In the deterministic mode, parts end where graphs do, and each split has its own copy.
  const i64 grain = sizes.deterministic ? shape.nodes : 1, grains = all_nodes / grain;
  const i64 begin = grains * part / sizes.parts * grain;
  const i64 end = grains * (part + 1) / sizes.parts * grain;
  float* const copy = tensors.grad_projected + sizes.deterministic * split * all_nodes * 2 * width;
  float* const partial =
      tensors.grad_weights + part % sizes.partials * (dim + splits * shape.pair_dim) * width;
  float* const pair_partial = partial + (dim + split * shape.pair_dim) * width;
  WarpScratch* const scratch = ptx::shared_memory<WarpScratch>();
  int buffer = 0;

  const int passes = (int(shape.hidden_blocks) / 2 + warps - 1) / warps;
  NO_UNROLL for (int pass = 0; (split + pass / passes * splits) * 16 < dim; ++pass) {
    const int first_d = (split + pass / passes * splits) * 16, first_slice = pass % passes * warps;
    const int busy_warps = min(warps, int(shape.hidden_blocks) / 2 - first_slice);
    const bool busy = warp < busy_warps;
    ItemTile<T, kFewFeatures, kHopper> tile(tensors, shape, scratch[warp], first_d,
                                            2 * (first_slice + warp), partial, pair_partial);
    // The winners are read two nodes ahead, so that their features can be fetched one ahead.
    const auto winner = [&](i64 index, int r) {
      return index < end && tile.dimension(r) < dim
                 ? __ldg(tensors.winners + index * dim + tile.dimension(r))
                 : -1;
    };
    int next[2] = {winner(begin, 0), winner(begin, 1)};
    int after[2] = {winner(begin + 1, 0), winner(begin + 1, 1)};
    i64 graph = begin / shape.nodes, i = begin - graph * shape.nodes;

    NO_UNROLL for (i64 index = begin; index < end; ++index) {
      const Node<float, Pair, kPacked> node(tensors.in, shape, graph, i);
      if (++i == shape.nodes) i = 0, ++graph;
      int j[2];
      float grad[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        j[r] = next[r], next[r] = after[r], after[r] = winner(index + 2, r);
        grad[r] = j[r] < 0 ? 0.0f : __ldg(tensors.grad_pooled + index * dim + tile.dimension(r));
        if (warp == 0)
          Node<float, Pair, kPacked>(tensors.in, shape, graph, i).prefetch_pair(next[r]);
      }
      if (busy) tile.through_activation(node, j, grad, copy + (index - node.i) * 2 * width);

      NO_UNROLL for (int block = 0; block < tile.pair_blocks(); ++block, buffer ^= 1) {
        if (busy) tile.add_pair_weight_gradient(node, j, block);
        if (!tensors.grad_pair_feats) continue;
        if (busy) tile.pair_gradients(block, scratch[warp].dpairs[buffer]);
        __syncthreads();
        NO_UNROLL for (int k = warp; k < 8; k += warps) {
          const int d = first_d + lane / 4 + k % 4 / 2 * 8, p = k / 4 * 8 + lane % 4 * 2 + k % 2;
          if (d >= dim) continue;
          float* const to = item_pairs(tensors, sizes) +
                            ((index * dim + d) * tile.pair_blocks() + block) * 16 + p;
          float sum = first_slice > 0 ? *to : 0.0f;
          UNROLL for (int w = 0; w < kMostWarps; ++w) {
            if (w < busy_warps) sum += scratch[w].dpairs[buffer][k][lane];
          }
          *to = sum;
        }
      }
    }
    if (busy) tile.flush();
  }
}

// A thread for each item. The first item of each edge adds up all of that edge's.
template <class Pair>
__global__ void scatter_pair_gradients(const Tensors tensors, const BackwardShape sizes) {
  const Shape& shape = sizes.readout;
  const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item >= shape.graphs * shape.nodes * shape.dim) return;
  const i64 node = item / shape.dim;
  const int dim = shape.dim, d = item - node * dim;
  const int* const winners = tensors.winners + node * dim;
  const int j = winners[d];
  int first = d, last = d;
  _Pragma("unroll 8") for (int e = 0; e < dim; ++e) {
    if (__ldg(winners + e) == j) first = min(first, e), last = e;
  }
  if (j < 0 || first < d) return;

  const i64 pitch = shape.pair_blocks * 16;
  Pair* const to =
      static_cast<Pair*>(tensors.grad_pair_feats) + (node * shape.nodes + j) * shape.pair_dim;
  for (int first_p = 0; first_p < shape.pair_dim; first_p += 16) {
    float sums[16] = {};
    for (int e = d; e <= last; ++e) {
      if (__ldg(winners + e) != j) continue;
      UNROLL for (int p = 0; p < 16; p += 4) {
        const auto vec =
            Vec<float>::load(item_pairs(tensors, sizes) + (node * dim + e) * pitch + first_p + p);
        UNROLL for (int k = 0; k < 4; ++k) sums[p + k] += vec[k];
      }
    }
    UNROLL for (int p = 0; p < 16; p += 4) {
      if (shape.pair_dim % 4 == 0) {
        if (first_p + p >= shape.pair_dim) continue;
        Vec<Pair, 4>::of([&](int k) { return sums[p + k]; }).store(to + first_p + p);
      } else {
        UNROLL for (int k = p; k < p + 4; ++k) {
          if (first_p + k < shape.pair_dim) to[first_p + k] = from_float<Pair>(sums[k]);
        }
      }
    }
  }
}
