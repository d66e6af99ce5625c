// Tensor accessors: a pointer with sizes and strides, indexed one dimension at a time.
#pragma once

#include "core.h"

namespace at {

template <class T>
struct DefaultPtrTraits {
  using PtrType = T*;
};

#ifdef __CUDACC__
template <class T>
struct RestrictPtrTraits {
  using PtrType = T* __restrict__;
};
#endif

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits,
          class Index = int64_t>
class TensorAccessor {
 public:
  using PtrType = typename Traits<T>::PtrType;

  C10_HOST_DEVICE TensorAccessor(PtrType data, const Index* sizes, const Index* strides)
      : data_(data), sizes_(sizes), strides_(strides) {}
  C10_HOST_DEVICE Index size(Index dim) const { return sizes_[dim]; }
  C10_HOST_DEVICE Index stride(Index dim) const { return strides_[dim]; }
  C10_HOST_DEVICE T* data() const { return data_; }

  using Row = std::conditional_t<N == 1, T&, TensorAccessor<T, N - 1, Traits, Index>>;
  using ConstRow =
      std::conditional_t<N == 1, const T&, const TensorAccessor<T, N - 1, Traits, Index>>;
  C10_HOST_DEVICE Row operator[](Index i) { return row(i); }
  C10_HOST_DEVICE ConstRow operator[](Index i) const { return row(i); }

 private:
  C10_HOST_DEVICE Row row(Index i) const {
    if constexpr (N == 1) {
      return data_[strides_[0] * i];
    } else {
      return {data_ + strides_[0] * i, sizes_ + 1, strides_ + 1};
    }
  }

  PtrType data_;
  const Index* sizes_;
  const Index* strides_;
};

// Holds its sizes and strides by value, so that it can be a kernel's argument.
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits,
          class Index = int64_t>
class GenericPackedTensorAccessor {
  using View = TensorAccessor<T, N, Traits, Index>;

 public:
  GenericPackedTensorAccessor(T* data, const int64_t* sizes, const int64_t* strides) : data_(data) {
    for (size_t i = 0; i < N; ++i) sizes_[i] = Index(sizes[i]), strides_[i] = Index(strides[i]);
  }
  C10_HOST_DEVICE Index size(Index dim) const { return sizes_[dim]; }
  C10_HOST_DEVICE Index stride(Index dim) const { return strides_[dim]; }
  C10_HOST_DEVICE T* data() const { return data_; }
  C10_DEVICE typename View::Row operator[](Index i) { return View(data_, sizes_, strides_)[i]; }
  C10_DEVICE typename View::ConstRow operator[](Index i) const {
    return View(data_, sizes_, strides_)[i];
  }

 private:
  typename View::PtrType data_;
  Index sizes_[N], strides_[N];
};

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;

}  // namespace at
