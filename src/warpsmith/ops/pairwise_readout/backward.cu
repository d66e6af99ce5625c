// The readout's backward pass through its edges. Only the winner of each (node, dimension) carries
// gradient, so the work is B·N·D items whatever the graph. With g the item's gradient, j its edge
// and h = own[i] + other[j] + pair[i, j] · Wp recomputed:
//   dh = g · w2[d] · silu'(h)      dw2[d] += g · silu(h)      dWp += dh ⊗ pair[i, j]
//   down[i] += dh                  dother[j] += dh            dpair[i, j] += dh · Wp
#include "mma.cuh"

constexpr int kItems = 16;     // dimensions that a block takes
constexpr int kFeatures = 16;  // pair features handled at once

// All is float32 and contiguous but the pair features and their gradient.
struct Tensors {
  const void* pair_feats;
  const int* winners;        // (B·N, D), -1 where a node has no edge
  const float* grad_pooled;  // (B·N, D)
  const float* projected;    // (B·N, 2, H): own and other
  const float* pair_weight;  // (P, H)
  const float* w2;           // (D, H)
  float* grad_projected;     // (copies, B·N, 2, H), zeroed
  float* grad_weights;       // (slots, D + P, H), zeroed: dw2, then dWp
  void* grad_pair_feats;     // zeroed, or null if unwanted
  float* item_pairs;         // (B·N, D, P padded): each item's part of dpair
};

struct Shape {
  i64 graphs, nodes, dim, pair_dim, hidden;
  i64 pair_strides[4];
  i64 parts;  // blocks that share the nodes for each 16 dimensions
  // Blocks share slots and copies, unless the order of the additions must be fixed.
  i64 slots, deterministic;
};

// One node's items, staged in shared memory.
struct alignas(16) Stage {
  float pairs[kFeatures][kItems];
  float grads[kItems];
  int edges[kItems];
};

// A thread takes one hidden unit; the sums over nodes stay in its registers where they fit.
template <class Pair, bool kFewFeatures>
__global__ void __launch_bounds__(256, 2) edge_gradients(const Tensors tensors, const Shape shape) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int dim = shape.dim, hidden = shape.hidden, pair_dim = shape.pair_dim;
  const int feature_blocks = kFewFeatures ? 1 : (pair_dim + kFeatures - 1) / kFeatures;
  const int tiles = (dim + kItems - 1) / kItems, first_d = blockIdx.x % tiles * kItems;
  const i64 part = blockIdx.x / tiles, all_nodes = shape.graphs * shape.nodes;

  // In the deterministic mode, parts end where graphs do, and each tile has its own copy.
  const i64 grain = shape.deterministic ? shape.nodes : 1, grains = all_nodes / grain;
  const i64 begin = grains * part / shape.parts * grain;
  const i64 end = grains * (part + 1) / shape.parts * grain;
  float* const grad_projected =
      tensors.grad_projected + shape.deterministic * (blockIdx.x % tiles) * all_nodes * 2 * hidden;
  float* const slot = tensors.grad_weights + blockIdx.x % shape.slots * (dim + pair_dim) * hidden;

  constexpr int kPitch = kWarp + 16;  // keeps the rows that a quarter warp reads in different banks
  Stage& stage = *ptx::shared_memory<Stage>();
  float* const warp_rows = reinterpret_cast<float*>(&stage + 1) + warp * kItems * kPitch;
  float* const warp_sums = reinterpret_cast<float*>(&stage + 1) + warps * kItems * kPitch;

  NO_UNROLL for (int first_h = 0; first_h < hidden; first_h += blockDim.x) {
    const bool active = first_h + threadIdx.x < hidden;
    const int h = active ? first_h + threadIdx.x : 0;
    const auto pair_weight = [&](int p, int unit) {
      return p < pair_dim && unit < hidden ? __ldg(tensors.pair_weight + i64(p) * hidden + unit)
                                           : 0.0f;
    };
    float w2[kItems], dw2[kItems] = {}, dpair_weight[kFeatures] = {};
    UNROLL for (int item = 0; item < kItems; ++item) {
      w2[item] = active && first_d + item < dim ? tensors.w2[i64(first_d + item) * hidden + h] : 0.0f;
    }
    const auto flush_pair_weight = [&](int first_p) {
      UNROLL for (int p = 0; p < kFeatures; ++p) {
        if (active && first_p + p < pair_dim) {
          atomicAdd(slot + i64(dim + first_p + p) * hidden + h, dpair_weight[p]);
        }
        dpair_weight[p] = 0.0f;
      }
    };

    i64 graph = begin / shape.nodes, i = begin - graph * shape.nodes - 1;
    NO_UNROLL for (i64 node = begin; node < end; ++node) {
      if (++i == shape.nodes) i = 0, ++graph;
      const Pair* const pairs = static_cast<const Pair*>(tensors.pair_feats) +
                                graph * shape.pair_strides[0] + i * shape.pair_strides[1];
      const auto stage_items = [&](int first_p) {
        __syncthreads();
        for (int at = threadIdx.x; at < kItems * kFeatures; at += blockDim.x) {
          const int item = at % kItems, p = first_p + at / kItems, d = first_d + item;
          const int j = d < dim ? tensors.winners[node * dim + d] : -1;
          Pair feature = {};
          if (j >= 0 && p < pair_dim) {
            feature = pairs[j * shape.pair_strides[2] + p * shape.pair_strides[3]];
          }
          stage.pairs[at / kItems][item] = to_float(feature);
          if (at >= kItems) continue;
          stage.edges[item] = j;
          stage.grads[item] = j >= 0 ? tensors.grad_pooled[node * dim + d] : 0.0f;
        }
        __syncthreads();
      };

      stage_items(0);
      const i64 others = ((node - i) * 2 + 1) * hidden + h;
      const float own = __ldg(tensors.projected + node * 2 * hidden + h);
      float dh[kItems], other[kItems];
      UNROLL for (int item = 0; item < kItems; ++item) {
        const int j = stage.edges[item];
        other[item] = j >= 0 ? __ldg(tensors.projected + others + i64(j) * 2 * hidden) : 0.0f;
        dh[item] = j >= 0 ? own : 0.0f;
      }
      NO_UNROLL for (int block = 0; block < feature_blocks; ++block) {
        if (block > 0) stage_items(block * kFeatures);
        UNROLL for (int p = 0; p < kFeatures; ++p) {
          const float weight = pair_weight(block * kFeatures + p, h);
          UNROLL for (int item = 0; item < kItems; ++item) dh[item] += weight * stage.pairs[p][item];
        }
      }

      float down = 0.0f;
      UNROLL for (int item = 0; item < kItems; ++item) {
        const float value = dh[item] + other[item], grad = stage.grads[item];
        const float sigmoid = ptx::reciprocal(1.0f + fast_exp(-value)), silu = value * sigmoid;
        dw2[item] += grad * silu;
        dh[item] = active ? grad * w2[item] * (sigmoid + silu * (1.0f - sigmoid)) : 0.0f;
        down += dh[item];
        const int j = stage.edges[item];
        if (active && j >= 0) atomicAdd(grad_projected + others + i64(j) * 2 * hidden, dh[item]);
        warp_rows[item * kPitch + lane] = dh[item];
      }
      if (active) atomicAdd(grad_projected + node * 2 * hidden + h, down);
      __syncwarp();

      NO_UNROLL for (int block = feature_blocks - 1; block >= 0; --block) {
        const int first_p = block * kFeatures;
        if (block < feature_blocks - 1) stage_items(first_p);
        UNROLL for (int p = 0; p < kFeatures; ++p) {
          UNROLL for (int item = 0; item < kItems; ++item) {
            dpair_weight[p] += dh[item] * stage.pairs[p][item];
          }
        }
        if constexpr (!kFewFeatures) flush_pair_weight(first_p);
        if (!tensors.grad_pair_feats) continue;

        // dh · Wp sums over threads: over a warp's on the tensor cores, then over the warps.
        const int g = lane / 4, t = lane % 4;
        float sums[2][4] = {};
        UNROLL for (int step = 0; step < kWarp / 16; ++step) {
          const int unit = 16 * step + 4 * t;
          const auto row = [&](int item) {
            return *reinterpret_cast<const Quad*>(warp_rows + item * kPitch + unit);
          };
          const auto a = Mma<float>::rows(row(g), row(g + 8));
          UNROLL for (int half = 0; half < 2; ++half) {
            Quad weights;
            UNROLL for (int k = 0; k < 4; ++k) {
              weights.at[k] = pair_weight(first_p + 8 * half + g, first_h + warp * kWarp + unit + k);
            }
            Mma<float>::multiply(sums[half], a, Mma<float>::column(weights));
          }
        }
        UNROLL for (int k = 0; k < 8; ++k) warp_sums[(warp * 8 + k) * kWarp + lane] = sums[k / 4][k % 4];
        __syncthreads();
        for (int at = threadIdx.x; at < kItems * kFeatures; at += blockDim.x) {
          const int k = at / kWarp, d = first_d + g + k % 4 / 2 * 8, p = k / 4 * 8 + 2 * t + k % 2;
          if (d >= dim) continue;
          float* const to =
              tensors.item_pairs + (node * dim + d) * feature_blocks * kFeatures + first_p + p;
          float sum = first_h > 0 ? *to : 0.0f;
          for (int w = 0; w < warps; ++w) sum += warp_sums[w * 8 * kWarp + at];
          *to = sum;
        }
      }
    }

    if constexpr (kFewFeatures) flush_pair_weight(0);
    UNROLL for (int item = 0; item < kItems; ++item) {
      if (active && first_d + item < dim) atomicAdd(slot + i64(first_d + item) * hidden + h, dw2[item]);
    }
  }
}

// A thread for each item. The first item of each edge adds up all of that edge's.
template <class Pair>
__global__ void scatter_pair_gradients(const Tensors tensors, const Shape shape) {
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

  const i64 pitch = (shape.pair_dim + kFeatures - 1) / kFeatures * kFeatures;
  Pair* const to = static_cast<Pair*>(tensors.grad_pair_feats) + (node * shape.nodes + j) * shape.pair_dim;
  for (int first_p = 0; first_p < shape.pair_dim; first_p += kFeatures) {
    float sums[kFeatures] = {};
    for (int e = d; e <= last; ++e) {
      if (__ldg(winners + e) != j) continue;
      UNROLL for (int p = 0; p < kFeatures; p += 4) {
        const auto pack = Pack<float>::load(tensors.item_pairs + (node * dim + e) * pitch + first_p + p);
        UNROLL for (int k = 0; k < 4; ++k) sums[p + k] += pack[k];
      }
    }
    UNROLL for (int p = 0; p < kFeatures; p += 4) {
      if (shape.pair_dim % 4 == 0) {
        if (first_p + p >= shape.pair_dim) continue;
        Pack<Pair, 4>::of([&](int k) { return sums[p + k]; }).store(to + first_p + p);
      } else {
        UNROLL for (int k = p; k < p + 4; ++k) {
          if (first_p + k < shape.pair_dim) to[first_p + k] = from_float<Pair>(sums[k]);
        }
      }
    }
  }
}
