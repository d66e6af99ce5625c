// Lists of types, and loops and tuples over them: the kernels can't include the standard library.
#pragma once

template <class... T>
struct List {
  static constexpr int kSize = sizeof...(T);

  template <class... Others>
  List<T..., Others...> operator+(List<Others...>) const;
};

template <class... Lists>
using Joined = decltype((Lists{} + ...));

// An Of<T> for each T of a list.
template <template <class> class Of, class Types>
struct Tuple {};

template <template <class> class Of, class T, class... Rest>
struct Tuple<Of, List<T, Rest...>> : Tuple<Of, List<Rest...>> {
  Of<T> first;
};

template <int K, class Types>
struct Pick;

template <class T, class... Rest>
struct Pick<0, List<T, Rest...>> {
  using Type = T;
  using From = List<T, Rest...>;
};

template <int K, class T, class... Rest>
struct Pick<K, List<T, Rest...>> : Pick<K - 1, List<Rest...>> {};

template <int K, class Types>
using Nth = typename Pick<K, Types>::Type;

template <int K, template <class> class Of, class Types>
__device__ auto& get(Tuple<Of, Types>& tuple) {
  return static_cast<Tuple<Of, typename Pick<K, Types>::From>&>(tuple).first;
}

template <int K, template <class> class Of, class Types>
__device__ const auto& get(const Tuple<Of, Types>& tuple) {
  return static_cast<const Tuple<Of, typename Pick<K, Types>::From>&>(tuple).first;
}

template <int N>
struct Int {};

// Calls visit(Int<0>{}) ... visit(Int<N - 1>{}).
template <int N, class Visit>
__device__ void for_each(Visit visit) {
  if constexpr (N > 0) {
    for_each<N - 1>(visit);
    visit(Int<N - 1>{});
  }
}

template <class... T>
__device__ constexpr int largest_size(List<T...>) {
  int size = 0;
  ((size = sizeof(T) > size ? sizeof(T) : size), ...);
  return size;
}
