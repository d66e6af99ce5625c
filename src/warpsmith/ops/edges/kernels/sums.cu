// The mean activations of each node's edges, from a sorted list. w2 commutes with sums, so it then
// runs once for each node.
//
// A node's edges may span runs. Each run's first piece has a row of its own, and every other piece
// begins where its node does, so it takes the node's row. The rows add up in a fixed order.
#include "tiles.cuh"

struct Tensors {
  Inputs in;
  float* pieces;  // (N + runs, padded H), zeroed
  int* stray;     // zeroed
  const int* offsets;
  void* means;       // (N, padded H)
  float* degrees;    // (N)
  float* multiples;  // (N), of the mean message, or NaN if an index was out of range
  i64 averages;
};

template <class Types, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    sum_runs(const Tensors tensors, const Shape shape) {
  const Inputs& in = tensors.in;
  const Walker walker(shape.slices());
  if (walker.is_idle(in)) return;
  int target = -1;
  u32 row = 0;
  Quad sums[2];
  const auto flush = [&] {
    float* const to = tensors.pieces + i64(row) * shape.width() + walker.part * kSliceUnits;
    UNROLL for (int b = 0; b < 2; ++b) {
      if (target >= 0) store_four(to + 16 * b + lane_column(), sums[b]);
      sums[b] = {};
    }
  };
  walker.walk<Types>(in, shape, tensors.stray, [&](const Edge* edges) {
    Tile tiles[2];
    activations<Types>(in, shape, edges, walker.part, tiles);
    UNROLL for (int r = 0; r < 2; ++r) {
      if (edges[r].opens_run || edges[r].target != target) {
        flush();
        target = edges[r].target;
        row = edges[r].opens_run ? u32(in.nodes) + edges[r].place / u32(in.run) : target;
      }
      UNROLL for (int b = 0; b < 2; ++b) sums[b] += tiles[b].row(r);
    }
  });
  flush();
}

constexpr int kQuads = kSliceUnits / 4;
constexpr int kBatch = 8;        // loads in flight
constexpr int kMostPieces = 16;  // that one thread adds up

// A block takes a slice of 32 nodes at a time, with a thread for every four units. All its threads
// share the pieces of a node that has many.
template <class T>
__global__ void __launch_bounds__(kWarp* kQuads)
    finish_sums(const Tensors tensors, const Shape shape) {
  const Inputs& in = tensors.in;
  const int width = shape.width(), slices = shape.slices();
  const int row = threadIdx.x / kQuads, quad = threadIdx.x % kQuads;
  __shared__ Quad shares[kWarp][kQuads];
  NO_UNROLL for (i64 item = blockIdx.x; item / slices * kWarp < in.nodes; item += gridDim.x) {
    const i64 first_node = item / slices * kWarp, node = first_node + row;
    const int unit = item % slices * kSliceUnits + 4 * quad;
    const auto add_pieces = [&](u32 first, u32 end, int step) {
      Quad sum;
      NO_UNROLL for (; first < end; first += kBatch * step) {
        Quad pieces[kBatch];
        UNROLL for (int i = 0; i < kBatch; ++i) {
          const u32 run = first + i * step;
          pieces[i] = load_four(tensors.pieces + (in.nodes + run) * width + unit, run < end);
        }
        UNROLL for (const Quad& piece : pieces) sum += piece;
      }
      return sum;
    };
    // In every warp, lane l knows the runs that open among the edges of node l.
    const auto offset = [&](int side) {
      const i64 at = min(first_node + threadIdx.x % kWarp + side, in.nodes);
      return min(u32(tensors.offsets[at]), u32(in.end));
    };
    const u32 begin = offset(0), end = max(offset(1), begin), run = in.run;
    const u32 first_run = (begin + run - 1) / run, end_run = (end + run - 1) / run;
    const auto of_node = [](u32 value, int lane) { return __shfl_sync(kAllLanes, value, lane); };
    u32 hubs = __ballot_sync(kAllLanes, end_run - first_run > kMostPieces);
    const u32 degree = of_node(end - begin, row);

    const u32 own_first = of_node(first_run, row), own_end = of_node(end_run, row);
    Quad sum = load_four(tensors.pieces + node * width + unit, node < in.nodes);
    if (!(hubs >> row & 1)) sum += add_pieces(own_first, own_end, 1);
    NO_UNROLL for (; hubs; hubs &= hubs - 1) {
      const int hub = __popc(~hubs & (hubs - 1));
      shares[row][quad] = add_pieces(of_node(first_run, hub) + row, of_node(end_run, hub), kWarp);
      __syncthreads();
      if (row == hub) {
        for (int other = 0; other < kWarp; ++other) sum += shares[other][quad];
      }
      __syncthreads();
    }
    if (node >= in.nodes) continue;
    UNROLL for (float& element : sum.at) element /= max(degree, 1u);
    store_four(static_cast<T*>(tensors.means) + node * width + unit, sum);
    if (unit > 0) continue;
    tensors.degrees[node] = degree;
    tensors.multiples[node] = *tensors.stray ? kNaN : tensors.averages ? degree > 0 : degree;
  }
}
