// The frame of a float32 matrix product, out[i][j] = Σ_r term(i, j, r), for any term.
//
// A block owns a tile of the output, and a thread a few rows of four columns in registers. The
// operands pass through shared memory in steps of kStep values of r, while the next step's loads
// are in flight.
#pragma once

#include "../../device/warp.cuh"

constexpr int kStep = 16;

using Float4 = Vec<float, 4>;

// The extents of the output and of r, which `splits` blocks share in runs of `span`.
struct Product {
  i64 rows, columns, depth, splits, span;
};

// A dense matrix whose rows are padded to whole vectors.
struct Matrix {
  float* data;
  int rows, pitch;

  __device__ float* at(int row, int column) const { return data + i64(row) * pitch + column; }
  __device__ bool has(int row, int column) const { return row < rows && column < pitch; }

  __device__ Float4 load(int row, int column) const {
    return has(row, column) ? Float4::load(at(row, column)) : Float4{};
  }
  __device__ void store(int row, int column, const float (&values)[4]) const {
    if (has(row, column)) Float4::of([&](int j) { return values[j]; }).store(at(row, column));
  }
};

template <int kTileRows, int kTileColumns, int kThreadRows>
struct Tile {
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kHeld = kThreadRows;
  static constexpr int kThreads = kRows / kHeld * kColumns / 4;

  int first_row, first_column, split, batch;  // of the block
  int begin, end;                             // its run of r
  const int row_in_tile = threadIdx.x / (kColumns / 4) * kHeld;
  const int column_in_tile = threadIdx.x % (kColumns / 4) * 4;

  __device__ explicit Tile(const Product& product) {
    u32 block = blockIdx.x;
    const auto digit = [&](u32 base) {
      const u32 low = block % base;
      block /= base;
      return low;
    };
    first_column = digit((product.columns + kColumns - 1) / kColumns) * kColumns;
    first_row = digit((product.rows + kRows - 1) / kRows) * kRows;
    split = digit(product.splits);
    batch = block;
    begin = split * product.span;
    end = min(begin + product.span, product.depth);
  }

  __device__ int row(int i) const { return first_row + row_in_tile + i; }
  __device__ int column() const { return first_column + column_in_tile; }

  // Calls step() once for each kStep values of r, which the panels then hold.
  template <class Step, class... Panels>
  __device__ void run(Step step, Panels&... panels) const {
    (panels.fetch(begin), ...);
    NO_UNROLL for (int r = begin; r < end; r += kStep) {
      (panels.stash(), ...);
      __syncthreads();
      if (r + kStep < end) (panels.fetch(r + kStep), ...);
      step();
    }
  }
};

// Two steps of one operand, as [r][i], so that one barrier a step is enough.
template <int kWidth>
struct Buffers {
  Float4 at[2][kStep][kWidth / 4 + 1];  // the padding spreads transposed stores over the banks
};

enum Major { kRowIsR, kColumnIsR };

// Moves kWidth lines of a source, from `first` on, through registers to shared memory. A source
// loads four neighbours in a row, and gives zeros beyond its edges.
template <int kThreads, Major kMajor, int kWidth, class Source>
struct Panel {
  static constexpr int kAcross = (kMajor == kRowIsR ? kWidth : kStep) / 4;
  static constexpr int kVectors = kWidth * kStep / 4, kEach = (kVectors + kThreads - 1) / kThreads;

  Buffers<kWidth>& buffers;
  const Source source;
  const int first;
  int current = 0;
  decltype(source.load(0, 0)) staged[kEach];

  __device__ void fetch(int r) {
    for_each_vector([&](auto& vector, int row, int column) {
      vector = kMajor == kRowIsR ? source.load(r + row, first + column)
                                 : source.load(first + row, r + column);
    });
  }

  __device__ void stash() {
    current ^= 1;
    for_each_vector([&](const auto& vector, int row, int column) {
      if constexpr (kMajor == kRowIsR) {
        buffers.at[current][row][column / 4] = Float4::of([&](int j) { return vector[j]; });
      } else {
        UNROLL for (int j = 0; j < 4; ++j) {
          reinterpret_cast<u32*>(buffers.at[current][column + j])[row] = __float_as_uint(vector[j]);
        }
      }
    });
  }

  template <int N>
  __device__ void read(int r, int line, float (&values)[N]) const {
    UNROLL for (int i = 0; i < N; i += 4) {
      const Float4 vector = buffers.at[current][r][(line + i) / 4];
      UNROLL for (int j = 0; j < 4; ++j) values[i + j] = vector[j];
    }
  }

  template <class Visit>
  __device__ void for_each_vector(Visit visit) {
    UNROLL for (int i = 0; i < kEach; ++i) {
      const u32 index = i * kThreads + threadIdx.x;
      if (kVectors % kThreads == 0 || index < kVectors) {
        visit(staged[i], index / kAcross, index % kAcross * 4);
      }
    }
  }
};

template <class T, Major kMajor, int kWidth, class Source>
__device__ auto panel(Buffers<kWidth>& buffers, Source source, int first) {
  return Panel<T::kThreads, kMajor, kWidth, Source>{buffers, source, first};
}
