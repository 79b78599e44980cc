// The fields of the C++ API's structs, found by the compiler. So no list of them here can fall behind.
#pragma once

#include <cstddef>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace sparsemla::python {

template <class T>
concept HasFields = std::is_aggregate_v<T>;

struct AnyField {
  template <class T>
  operator T() const;
};

// The most initialisers that T accepts.
template <HasFields T, class... Found>
consteval size_t count_fields() {
  if constexpr (requires { T{Found{}..., AnyField{}}; }) {
    return count_fields<T, Found..., AnyField>();
  } else {
    return sizeof...(Found);
  }
}

// A tuple of references to the fields of `value`, in order.
template <HasFields T>
auto fields(T& value) {
  constexpr size_t kCount = count_fields<T>();
  static_assert(kCount <= 20, "add lines below for so many fields");
#define SPARSEMLA_TIE(count, ...)  \
  if constexpr (kCount == count) { \
    auto& [__VA_ARGS__] = value;   \
    return std::tie(__VA_ARGS__);  \
  }
  SPARSEMLA_TIE(1, a)
  SPARSEMLA_TIE(2, a, b)
  SPARSEMLA_TIE(3, a, b, c)
  SPARSEMLA_TIE(4, a, b, c, d)
  SPARSEMLA_TIE(5, a, b, c, d, e)
  SPARSEMLA_TIE(6, a, b, c, d, e, f)
  SPARSEMLA_TIE(7, a, b, c, d, e, f, g)
  SPARSEMLA_TIE(8, a, b, c, d, e, f, g, h)
  SPARSEMLA_TIE(9, a, b, c, d, e, f, g, h, i)
  SPARSEMLA_TIE(10, a, b, c, d, e, f, g, h, i, j)
  SPARSEMLA_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
  SPARSEMLA_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
  SPARSEMLA_TIE(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  SPARSEMLA_TIE(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  SPARSEMLA_TIE(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  SPARSEMLA_TIE(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  SPARSEMLA_TIE(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  SPARSEMLA_TIE(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  SPARSEMLA_TIE(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  SPARSEMLA_TIE(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef SPARSEMLA_TIE
}

// How many fields a text such as "{.a = f(x, y), .b = 1}" sets.
consteval size_t count_designators(std::string_view text) {
  size_t count = 0;
  int depth = 0;
  char previous = ' ';
  for (const char letter : text) {
    if (letter == '(' || letter == '{') ++depth;
    if (letter == ')' || letter == '}') --depth;
    if (letter == '.' && (previous == '{' || previous == ',') && depth == 1) ++count;
    if (letter != ' ') previous = letter;
  }
  return count;
}

template <class T, size_t kDesignators>
struct Complete {
  static_assert(kDesignators == count_fields<T>(), "EVERY_FIELD leaves out a field of this struct");
  using Type = T;
};

}  // namespace sparsemla::python

// Makes a Struct from `{.a = ..., .b = ...}`, and compiles only if that names every field. The compilers' own warning
// overlooks fields with a default. Write `.field = {}` for one that is set later.
#define EVERY_FIELD(Struct, ...) Complete<Struct, count_designators(#__VA_ARGS__)>::Type __VA_ARGS__
