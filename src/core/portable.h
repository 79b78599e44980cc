// Small helpers that compile for both the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SPARSEMLA_PORTABLE __host__ __device__ __forceinline__
#else
#define SPARSEMLA_PORTABLE inline
#endif

// For rarely run loops, which would bloat a kernel if unrolled.
#ifdef __CUDA_ARCH__
#define SPARSEMLA_KEEP_LOOP _Pragma("unroll 1")
#else
#define SPARSEMLA_KEEP_LOOP
#endif

namespace sparsemla {

inline constexpr float kInfinity = HUGE_VALF;
inline constexpr float kNaN = NAN;

template <class T>
SPARSEMLA_PORTABLE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SPARSEMLA_PORTABLE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SPARSEMLA_PORTABLE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

// For a >= 0 and b > 0; never overflows.
template <class A, class B>
SPARSEMLA_PORTABLE constexpr auto ceil_div(A a, B b) {
  return a / b + (a % b != 0 ? 1 : 0);
}

template <class A, class B>
SPARSEMLA_PORTABLE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class To, class From>
SPARSEMLA_PORTABLE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The half-open range [begin, end).
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  SPARSEMLA_PORTABLE bool empty() const { return end <= begin; }
  SPARSEMLA_PORTABLE int32_t size() const { return empty() ? 0 : end - begin; }
  SPARSEMLA_PORTABLE bool contains(int32_t index) const { return begin <= index && index < end; }
  SPARSEMLA_PORTABLE bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
  SPARSEMLA_PORTABLE Range intersect(Range other) const { return {max_of(begin, other.begin), min_of(end, other.end)}; }

  // The smallest range that holds both.
  SPARSEMLA_PORTABLE Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {min_of(begin, other.begin), max_of(end, other.end)};
  }
};

// Optional bounds on the columns of each row.
struct RowBounds {
  const int32_t* starts = nullptr;
  const int32_t* ends = nullptr;

  // The part of [0, columns) within the row's bounds; begin <= end.
  SPARSEMLA_PORTABLE Range of(int64_t row, int32_t columns) const {
    const int32_t begin = starts != nullptr ? clamp_to(starts[row], 0, columns) : 0;
    return {begin, ends != nullptr ? clamp_to(ends[row], begin, columns) : columns};
  }
};

}  // namespace sparsemla
