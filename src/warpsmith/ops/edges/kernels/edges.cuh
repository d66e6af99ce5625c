// What the kernels on edge lists share: their arguments, and the walk along the list.
//
// Work is shared out by edges, never by nodes, so degrees don't matter: every tile is full, and a
// node with a million edges is spread over the GPU. The list is cut into runs of equal length. The
// four lanes 4g to 4g + 3 walk one run, and own the rows g and g + 8 of the warp's tiles. So
// neighbouring edges meet in one lane's registers, and are combined until their target changes.
#pragma once

#include "../../device/mma.cuh"
#include "activations.cuh"

using u64 = unsigned long long;

constexpr int kWarps = 4;        // of a block
constexpr int kWarpRuns = 8;     // that a warp walks side by side
constexpr int kSliceUnits = 32;  // hidden units that a warp has in registers at once

// Whatever depends on the graph's size travels with the pointers, so one plan serves every graph.
struct Inputs {
  char* unused_workspace;
  char* weights;  // laid out, as `Weights` of tiles.cuh has them
  const void *node_feats, *features, *w1, *b1, *w2, *b2, *sources, *targets;
  const i64* order;  // each edge's row of `features`, or null if that is its place in the list
  const float* projected;      // (N, 2, padded H): a node's term as a target, and then as a source
  i64 nodes, first, end, run;  // the launch takes the edges from `first` to `end`
};

struct Shape {
  i64 dim, hidden, pair_dim, out_dim;          // D, H, P, D_out
  i64 hidden_blocks, pair_blocks, out_blocks;  // of 16, after padding
  Operand node, feature, w1, b1, w2, b2, grad;
  i64 source_stride, target_stride;
  i64 differences;  // whether w1 takes the source minus the target, and not the source
  float leak;

  __device__ int width() const { return int(hidden_blocks) * 16; }
  __device__ int slices() const { return width() / kSliceUnits; }
  __device__ int out_width() const { return int(out_blocks) * 16; }
};

// The types of a call. Products take operands of type T. Feature is void without edge features, of
// which four load at once if kPacked.
template <class T_, class Activation_, class Index_, class Feature_, bool kPacked_>
struct Types {
  using T = T_;
  using Activation = Activation_;
  using Index = Index_;
  using Feature = Feature_;
  static constexpr bool kPacked = kPacked_, kHasFeatures = !kSame<Feature, void>;
};

__device__ inline int lane_group() { return threadIdx.x % kWarp / 4; }

// The first of a lane's four columns in a block of 16.
__device__ inline int lane_column() { return threadIdx.x % 4 * 4; }

// For atomics on 8-byte elements a block of 16 columns is transposed, so that four lanes fill one
// sector. This is where the i-th of the four columns from `column` on then lies.
__device__ inline int transposed_place(int column, int i) {
  return column / 16 * 16 + column % 16 / 4 + 4 * i;
}

struct Edge {
  int source = 0;
  int target = -1;  // negative past the run's end, or if an index is out of range
  u32 place = 0;    // in the list
  u32 row = 0;      // of the features
  bool opens_run = false;

  __device__ bool exists() const { return target >= 0; }
};

// A warp keeps to one of `parts` ranges of columns. A team has a warp for each, on the same edges.
struct Walker {
  int part, team, teams;

  __device__ explicit Walker(int parts) {
    const int warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
    part = warp % parts, team = warp / parts, teams = gridDim.x * kWarps / parts;
  }

  __device__ bool is_idle(const Inputs& in) const {
    return team >= teams || in.first + team * kWarpRuns * in.run >= in.end;
  }

  // Calls visit(edges) with two neighbouring edges of the lane's run at a time. An index out of
  // range sets `*stray`, unless that is null.
  template <class Types, class Visit>
  __device__ void walk(const Inputs& in, const Shape& shape, int* stray, Visit visit) const {
    using Index = typename Types::Index;
    const int run = in.run;
    const i64 stride = teams * kWarpRuns * in.run;
    NO_UNROLL for (i64 first = in.first + team * kWarpRuns * in.run; first < in.end;
                   first += stride) {
      const u32 begin = first + lane_group() * run;
      const int length = min(in.end - begin, in.run);
      // The indices are read a tile ahead, since all other loads wait for them.
      Index sources[2] = {}, targets[2] = {};
      u32 rows[2] = {};
      const auto fetch = [&](int step) {
        UNROLL for (int r = 0; r < 2; ++r) {
          if (step + r >= length) continue;
          const u32 place = begin + step + r;
          sources[r] = __ldg(static_cast<const Index*>(in.sources) + place * shape.source_stride);
          targets[r] = __ldg(static_cast<const Index*>(in.targets) + place * shape.target_stride);
          rows[r] = Types::kHasFeatures && in.order ? __ldg(in.order + place) : place;
        }
      };
      fetch(0);
      NO_UNROLL for (int step = 0; step < run; step += 2) {
        Edge edges[2];
        UNROLL for (int r = 0; r < 2; ++r) {
          const bool listed = step + r < length;
          const bool inside = u64(sources[r]) < u64(in.nodes) && u64(targets[r]) < u64(in.nodes);
          if (listed && !inside && stray) *stray = 1;
          edges[r] = {int(sources[r]), listed && inside ? int(targets[r]) : -1, begin + step + r,
                      rows[r], step + r == 0};
        }
        fetch(step + 2);
        visit(edges);
      }
    }
  }
};
