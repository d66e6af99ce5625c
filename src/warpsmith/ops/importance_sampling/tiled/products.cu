// Large mixtures. With t = x - mu, and the shares c of ../backward.cu, the work is three products:
//
//   densities  [n][k]  Σ_d (t / std)²                   then, for each sample, log p or its shares
//   moments    [k][d]  Σ_n c·t and Σ_n c·(t² - std²)    for dmu and dstd
//   slopes     [n][d]  Σ_k c·t / std²                   for dx
//
// Expanding the squares would make them true matrix products, but cancels wherever a Gaussian is
// narrow for its distance from the centre. Forming t costs two to four instructions a term, and
// loses nothing. All sums have a fixed order.
#include "chunk.cuh"

#define FOR_EACH_HELD(T) \
  UNROLL for (int i = 0; i < T::kHeld; ++i) UNROLL for (int j = 0; j < 4; ++j)
#define FOR_EACH_R _Pragma("unroll 8") for (int r = 0; r < kStep; ++r)

// Leaves each thread 128 registers.
template <class T>
constexpr int kBlocksPerSm = 512 / T::kThreads;

template <class S, class T>
__global__ void __launch_bounds__(T::kThreads, kBlocksPerSm<T>)
    densities(const Inputs in, const Shape shape) {
  __shared__ Buffers<T::kRows> of_rows;
  __shared__ Buffers<T::kColumns> of_columns[2];
  const T tile(shape.densities);
  const Chunk chunk(in, shape, tile.batch);

  // As in ../samples.cuh, z takes one instruction unless a mean lies far out. Every warp looks at
  // all of the tile's Gaussians, and so all agree.
  bool far = false;
  UNROLL for (int i = 0; i < T::kColumns; i += kWarp) {
    const int k = tile.first_column + (i + threadIdx.x % kWarp) % T::kColumns;
    far |= k < chunk.gaussians && chunk.far_dims()[k] > 0.0f;
  }
  far = __any_sync(kAllLanes, far);

  auto xs = panel<T, kColumnIsR>(of_rows, S(in, chunk), tile.first_row);
  auto shifts =
      panel<T, kColumnIsR>(of_columns[0], far ? chunk.mus() : chunk.shifts(), tile.first_column);
  auto precisions = panel<T, kColumnIsR>(of_columns[1], chunk.precisions(), tile.first_column);

  float totals[T::kHeld][4] = {};
  const auto run = [&](auto z_of) {
    const auto step = [&] {
      // Each step sums apart: the error of a log-density is the relative error of every share.
      float squares[T::kHeld][4] = {};
      FOR_EACH_R {
        float x[T::kHeld], shift[4], precision[4];
        xs.read(r, tile.row_in_tile, x);
        shifts.read(r, tile.column_in_tile, shift);
        precisions.read(r, tile.column_in_tile, precision);
        FOR_EACH_HELD(T) {
          const float z = z_of(x[i], shift[j], precision[j]);
          squares[i][j] = fmaf(z, z, squares[i][j]);
        }
      }
      FOR_EACH_HELD(T) totals[i][j] += squares[i][j];
    };
    tile.run(step, xs, shifts, precisions);
  };
  if (far) {
    run([](float x, float mu, float precision) { return (x - mu) * precision; });
  } else {
    run([](float x, float shift, float precision) { return fmaf(x, precision, shift); });
  }
  UNROLL for (int i = 0; i < T::kHeld; ++i) {
    chunk.squares(tile.split).store(tile.row(i), tile.column(), totals[i]);
  }
}

// Adds to the sums of the mixture's earlier chunks.
template <class S, class T>
__global__ void __launch_bounds__(T::kThreads, kBlocksPerSm<T>)
    moments(const Inputs in, const Shape shape) {
  __shared__ Buffers<T::kRows> of_rows;
  __shared__ Buffers<T::kColumns> of_columns;
  const T tile(shape.moments);
  const Chunk chunk(in, shape, tile.batch);
  auto shares = panel<T, kRowIsR>(of_rows, chunk.shares(), tile.first_row);
  auto xs = panel<T, kRowIsR>(of_columns, S(in, chunk), tile.first_column);

  Float4 mu[T::kHeld], variance[T::kHeld];
  UNROLL for (int i = 0; i < T::kHeld; ++i) {
    mu[i] = chunk.mus().load(tile.row(i), tile.column());
    variance[i] = chunk.variances().load(tile.row(i), tile.column());
  }
  float first[T::kHeld][4] = {}, second[T::kHeld][4] = {}, total[T::kHeld] = {};
  const auto step = [&] {
    float all_c[T::kHeld] = {};
    FOR_EACH_R {
      float c[T::kHeld], x[4];
      shares.read(r, tile.row_in_tile, c);
      xs.read(r, tile.column_in_tile, x);
      FOR_EACH_HELD(T) {
        const float t = x[j] - mu[i][j], ct = c[i] * t;
        first[i][j] += ct;
        second[i][j] = fmaf(ct, t, second[i][j]);
      }
      UNROLL for (int i = 0; i < T::kHeld; ++i) all_c[i] += c[i];
    }
    // Near a good fit the two terms cancel, so neither may grow large first.
    FOR_EACH_HELD(T) second[i][j] = fmaf(-all_c[i], variance[i][j], second[i][j]);
    UNROLL for (int i = 0; i < T::kHeld; ++i) total[i] += all_c[i];
  };
  tile.run(step, shares, xs);

  const auto add = [&](Matrix sums, int row, int column, float (&values)[4]) {
    const Float4 earlier = shape.first_row ? sums.load(row, column) : Float4{};
    UNROLL for (int j = 0; j < 4; ++j) values[j] += earlier[j];
    sums.store(row, column, values);
  };
  UNROLL for (int i = 0; i < T::kHeld; ++i) {
    add(chunk.sums(tile.split, 0), tile.row(i), tile.column(), first[i]);
    add(chunk.sums(tile.split, 1), tile.row(i), tile.column(), second[i]);
  }
  const Matrix totals = {chunk.sums(tile.split, 2).data, 1, chunk.gaussian_pitch};
  if (tile.column() == 0) add(totals, 0, tile.row(0), total);
}

// Adds w · dmean to four dimensions of dx, and stores them.
template <class T>
__device__ void store_dx(const BackwardTensors& tensors, const Chunk& chunk, int row, int first,
                         float (&dx)[4]) {
  const i64 n = chunk.sample(row), dim = chunk.shape.dim;
  if (row >= chunk.rows || first >= dim) return;
  if (tensors.grad_mean) {
    const float* const dmean = tensors.grad_mean + n / chunk.shape.count * dim + first;
    UNROLL for (int j = 0; j < 4; ++j) {
      if (first + j < dim) dx[j] += chunk.weights()[row] * dmean[j];
    }
  }
  T* const to = static_cast<T*>(tensors.grad_samples) + n * dim + first;
  if (dim % 4 == 0) return Vec<T, 4>::of([&](int j) { return dx[j]; }).store(to);
  UNROLL for (int j = 0; j < 4; ++j) {
    if (first + j < dim) to[j] = from_float<T>(dx[j]);
  }
}

template <class S, class T>
__global__ void __launch_bounds__(T::kThreads, kBlocksPerSm<T>)
    slopes(const BackwardTensors tensors, const Shape shape) {
  __shared__ Buffers<T::kRows> of_rows;
  __shared__ Buffers<T::kColumns> of_columns[2];
  const T tile(shape.slopes);
  const Chunk chunk(tensors.in, shape, tile.batch);
  auto shares = panel<T, kColumnIsR>(of_rows, chunk.shares(), tile.first_row);
  auto mus = panel<T, kRowIsR>(of_columns[0], chunk.mus(), tile.first_column);
  auto curvatures = panel<T, kRowIsR>(of_columns[1], chunk.curvatures(), tile.first_column);

  float x[T::kHeld][4], slope[T::kHeld][4] = {};
  UNROLL for (int i = 0; i < T::kHeld; ++i) {
    const auto loaded = S(tensors.in, chunk).load(tile.row(i), tile.column());
    UNROLL for (int j = 0; j < 4; ++j) x[i][j] = loaded[j];
  }
  const auto step = [&] {
    FOR_EACH_R {
      float c[T::kHeld], mu[4], curvature[4];
      shares.read(r, tile.row_in_tile, c);
      mus.read(r, tile.column_in_tile, mu);
      curvatures.read(r, tile.column_in_tile, curvature);
      FOR_EACH_HELD(T) slope[i][j] = fmaf(c[i] * (mu[j] - x[i][j]), curvature[j], slope[i][j]);
    }
  };
  tile.run(step, shares, mus, curvatures);
  UNROLL for (int i = 0; i < T::kHeld; ++i) {
    if (shape.slopes.splits > 1) {
      chunk.parts(tile.split).store(tile.row(i), tile.column(), slope[i]);
    } else {
      store_dx<typename S::T>(tensors, chunk, tile.row(i), tile.column(), slope[i]);
    }
  }
}

template <class T>
__global__ void add_slopes(const BackwardTensors tensors, const Shape shape) {
  const i64 vectors = (shape.dim + 3) / 4;
  const Item item(shape, shape.rows * vectors);
  const Chunk chunk(tensors.in, shape, item.mixture);
  const int row = item.index / vectors, d = item.index % vectors * 4;
  float slope[4] = {};
  item.for_each(shape.slopes.splits, 1, [&](int split) {
    const Float4 part = chunk.parts(split).load(row, d);
    UNROLL for (int j = 0; j < 4; ++j) slope[j] += part[j];
  });
  UNROLL for (float& value : slope) value = item.sum(value);
  if (item.leads) store_dx<T>(tensors, chunk, row, d, slope);
}
