// The contract between an operator and the reduction kernels.
//
// A line is the run of elements that one reduction covers. It is a row if it follows the tensor's
// densest axis and a column if not. An operator is a struct derived from `Policy`:
//
//   struct RmsNorm : Policy {
//     using Inputs = List<Half>;    // an element of each is loaded for every element of a line
//     using Outputs = List<Half>;   // and one of each is stored
//     using Results = List<float>;  // one number of each is stored for every line
//     using Lookups = List<float>;  // what the policy reads itself: by line, by column or both
//     enum { kX, kOut, kScale, kWeight };  // operands are numbered through these four lists
//
//     struct Scalars { float eps; };
//     using State = float;          // a running reduction: any plain struct that has `+`
//     using Factor = Floats<1>;     // what is known of a line once it is reduced
//
//     static void add(State& sum, auto each, const auto& line) {
//       each([&](auto in) { sum += in[kX] * in[kX]; });
//     }
//     static Factor finish(State sum, const auto& line) {
//       return {rsqrtf(sum / line.along.size + line.scalars.eps)};
//     }
//     static Floats<1> apply(Factor scale, auto in, const auto& line) {
//       return {in[kX] * scale[0] * read<kWeight>(line, in.index)};
//     }
//   };
//
// `each` visits a batch of the line's elements, never padding, and may be called more than once.
// Without Outputs there is no `apply`. Without a State there is `Factor factor(line)` in place of
// `add` and `finish`. These are optional:
//
//   Total              a wider State, in which `merge` adds up the parts of a split line
//   results(factor)    the line's Results, if those are not the Factor itself
//   kBatch             the most elements of a batch in registers, a power of two from 8 on. What
//                      `add` computes in one visit and uses in the next takes a register for each.
//   kPadding           a first input that changes no state if all others are zero. `each` then
//                      visits such padding too, which spares the tests, so `add` must not use
//                      `in.index`. A policy that has one, and no results or lookups, must not use
//                      `in.index` at all: the cooperative kernel takes it on any layout.
//   Scalars::segments  see `Segments`
//
// The plan is told the sizes of State and Factor: see `Policy` in layout.py.
#pragma once

#include "../device/lists.cuh"
#include "../device/numbers.cuh"

template <int N>
struct Floats {
  float of[N];

  __device__ float operator[](int k) const { return of[k]; }

  // A single input can be taken as the number that it is.
  __device__ operator float() const
    requires(N == 1)
  {
    return of[0];
  }
};

// The inputs at one place of a line.
template <int N>
struct Element : Floats<N> {
  i64 index;
};

// Lines that come in segments, like a channel through a batch of images. Each input and output
// skips so many elements after each segment. A line has under 2³² elements, and a vector spans no
// gap.
template <int kInputsAndOutputs>
struct Segments {
  i64 length, gap[kInputsAndOutputs];
};

template <class Op>
constexpr bool kSegmented = requires(typename Op::Scalars scalars) { scalars.segments; };

// What the gaps add to the offset of a line's element.
template <class Op, int K>
__device__ i64 skipped(const typename Op::Scalars& scalars, u32 index) {
  if constexpr (kSegmented<Op>)
    return index / u32(scalars.segments.length) * scalars.segments.gap[K];
  return 0;
}

struct Policy {
  using Outputs = List<>;
  using Results = List<>;
  using Lookups = List<>;
  using State = void;
  using Total = void;

  struct Scalars {
    float unused;
  };

  template <int N>
  __device__ static Floats<N> results(Floats<N> factor) {
    return factor;
  }
};

template <class Op>
using Operands =
    Joined<typename Op::Inputs, typename Op::Outputs, typename Op::Results, typename Op::Lookups>;

template <class Op>
constexpr int kInputs = Op::Inputs::kSize;
template <class Op>
constexpr int kOutputs = Op::Outputs::kSize;
template <class Op>
constexpr bool kPadded = requires { Op::kPadding; };

// How many elements of the widest input or output fill 16 bytes.
template <class Op>
constexpr int kVecSizeOf = 16 / largest_size(Joined<typename Op::Inputs, typename Op::Outputs>{});

template <class Op>
__device__ constexpr int batch_size(int elements) {
  if constexpr (requires { Op::kBatch; }) return Op::kBatch < elements ? Op::kBatch : elements;
  return elements;
}

template <class Op>
__device__ constexpr float padding(int input) {
  if constexpr (kPadded<Op>) return input == 0 ? Op::kPadding : 0.0f;
  return 0.0f;
}

// Strides or offsets, in elements, for each operand.
template <class Op>
struct Places {
  i64 of[Operands<Op>::kSize];

  __device__ i64 operator[](int k) const { return of[k]; }

  __device__ Places moved(const Places& stride, i64 steps) const {
    Places places;
    UNROLL for (int k = 0; k < Operands<Op>::kSize; ++k) places.of[k] = of[k] + steps * stride[k];
    return places;
  }
};

template <class Op>
struct Axis {
  i64 size;
  Places<Op> stride;
};

// Where a line starts. The axes tell lines apart, and lines are numbered along the first of them.
template <class Op, int kRank, class Number>
__device__ Places<Op> locate(const Axis<Op> (&across)[kRank], Number line) {
  Places<Op> at = {};
  UNROLL for (int a = 0; a < kRank; ++a) {
    const Number size = across[a].size;
    at = at.moved(across[a].stride, a + 1 < kRank ? line % size : line);
    if (a + 1 < kRank) line /= size;
  }
  return at;
}

template <class Op>
struct LineTensors {
  char* workspace;
  void* operands[Operands<Op>::kSize];
};

template <int K, class Op>
__device__ Nth<K, Operands<Op>>* operand(const LineTensors<Op>& tensors) {
  return static_cast<Nth<K, Operands<Op>>*>(tensors.operands[K]);
}

template <class Op>
struct Line {
  const LineTensors<Op>& tensors;
  const Axis<Op>& along;
  const typename Op::Scalars& scalars;
  Places<Op> at;
  i64 number;
};

template <int K, class Op>
__device__ auto* start_of(const Line<Op>& line) {
  return operand<K>(line.tensors) + line.at[K];
}

// False for a lookup that the caller left out.
template <int K, class Op>
__device__ bool has(const Line<Op>& line) {
  return line.tensors.operands[K];
}

// An integer as it is, and anything else as a float.
template <class T>
__device__ auto fetch(const T* element) {
  if constexpr (kSame<T, Half> || kSame<T, BFloat>) {
    return to_float(T{__ldg(&element->bits)});
  } else {
    return __ldg(element);
  }
}

// One element of a lookup or an input.
template <int K, class Op>
__device__ auto read(const Line<Op>& line, i64 index = 0) {
  return fetch(start_of<K>(line) + index * line.along.stride[K]);
}
