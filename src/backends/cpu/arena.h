// Carves a workspace into arrays. Sizing and running go through the same code, so they cannot disagree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/backend.h"
#include "backends/cpu/threads.h"

namespace sparsemla::cpu {

class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  // Hands out null and only counts.
  Arena() = default;

  explicit Arena(const Launch& launch)
      : base_(launch.workspace + -reinterpret_cast<uintptr_t>(launch.workspace) % kAlignment) {}

  // The array is uninitialised and starts a cache line.
  template <class T>
  T* take(int64_t count) {
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), kAlignment);
    return array;
  }

  // `rows` such arrays.
  template <class T>
  Matrix<T> take(int64_t rows, int64_t count) {
    const auto stride = static_cast<int64_t>(round_up(count * sizeof(T), kAlignment) / sizeof(T));
    return {take<T>(rows * stride), stride};
  }

  size_t bytes() const { return used_ + kAlignment; }

 private:
  std::byte* base_ = nullptr;
  size_t used_ = 0;
};

// How many of `wanted` arrays of `bytes` each fit in `budget`, but at least one.
inline int fitting(int64_t wanted, size_t bytes, size_t budget) {
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>(wanted, budget / (bytes + Arena::kAlignment))));
}

// How many threads get `bytes` of scratch each. The other half of the limit is left for what they share.
inline int scratch_workers(int64_t tasks, size_t bytes) {
  return fitting(std::min<int64_t>(tasks, max_workers()), bytes, kWorkspaceLimit / 2);
}

// The kernel of a class whose constructor takes its memory from an Arena, and whose run() does the work.
template <class Job, class Problem>
Kernel<Problem> kernel_of(Status (*supports)(const Problem&) = nullptr) {
  const auto workspace_size = [](const Problem& problem, int /*device*/) {
    Arena arena;
    [[maybe_unused]] const Job job(problem, arena);
    return arena.bytes();
  };
  const auto run = [](const Problem& problem, const Launch& launch) {
    Arena arena(launch);
    Job(problem, arena).run();
    return Status();
  };
  return {.supports = supports, .workspace_size = workspace_size, .run = run};
}

}  // namespace sparsemla::cpu
