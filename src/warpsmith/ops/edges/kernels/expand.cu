// For layers too wide to fuse: writes out the operands of cuBLAS's products with w2, for one chunk
// of the edges.
#include "tiles.cuh"

struct Tensors {
  Inputs in;
  void* activations;  // (end − first, padded H)
  // The backward pass alone has these.
  const void* grad;     // (N, padded D_out)
  const int* winners;   // likewise
  void* grad_messages;  // (end − first, padded D_out)
};

template <class Types, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    expand_runs(const Tensors tensors, const Shape shape) {
  using T = typename Types::T;
  const Inputs& in = tensors.in;
  const Walker walker(shape.slices());
  if (walker.is_idle(in)) return;
  const int unit = walker.part * kSliceUnits + lane_column();
  walker.walk<Types>(in, shape, nullptr, [&](const Edge* edges) {
    Tile tiles[2];
    activations<Types>(in, shape, edges, walker.part, tiles);
    UNROLL for (int at = 0; at < 4; ++at) {
      const int r = at / 2, b = at % 2, column = unit + 16 * b;
      if (edges[r].place >= in.end) continue;
      const i64 row = edges[r].place - in.first;
      store_four(static_cast<T*>(tensors.activations) + row * shape.width() + column,
                 tiles[b].row(r));
      if (!tensors.grad) continue;
      NO_UNROLL for (int d = column; d < shape.out_width(); d += shape.width()) {
        const auto* const grad = static_cast<const T*>(tensors.grad);
        store_four(static_cast<T*>(tensors.grad_messages) + row * shape.out_width() + d,
                   won_gradient(grad, tensors.winners, shape, edges[r], d));
      }
    }
  });
}
