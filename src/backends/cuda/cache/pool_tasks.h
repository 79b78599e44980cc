// How append_pooled divides its work. A task is one pool that a request's new tokens touch, complete or not.
//
// The host does not know the lengths, so request b owns the tasks from row_offsets[b] / kpool + 2 * b on. That is
// enough, as S tokens touch at most S / kpool + 2 pools, and it leaves at most two tasks of a request empty.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/request_lookup.h"
#include "backends/problems/cache.h"
#include "core/divisor.h"
#include "core/portable.h"

namespace sparsemla::gpu::cache {

struct PoolTask {
  PooledRequest request;
  int32_t pool = 0;
  int32_t first = 0;    // The position of the pool's first member.
  int32_t members = 0;  // Those that exist after this call, earlier ones included. None in an empty task.
};

SPARSEMLA_PORTABLE int32_t tail_slot_of(const AppendPooledProblem& problem, int32_t request) {
  return problem.tail_slots != nullptr ? problem.tail_slots[request] : request;
}

class PoolTasks {
 public:
  explicit PoolTasks(const AppendPooledProblem& problem)
      : kpool_(problem.kpool), count_(problem.rows / problem.kpool + kSpare * problem.batch.requests) {
    const double requests = problem.batch.requests;
    const double per_task = requests / (static_cast<double>(problem.rows) / problem.kpool + kSpare * requests);
    guess_slope_ = static_cast<float>(per_task);
    guess_base_ = static_cast<float>(per_task * (1.0 - 0.5 / problem.kpool));
  }

  int32_t count() const { return count_; }

  SPARSEMLA_PORTABLE Owner owner_of(const AppendPooledProblem& problem, int32_t index) const {
    // The guess is right if all requests have equally many rows, as in decoding.
    const auto guess = static_cast<int32_t>(static_cast<float>(index) * guess_slope_ + guess_base_);
    return find_owner(problem.batch, index, guess,
                      [&](int32_t request, int32_t first_row) { return first_task(problem, request, first_row); });
  }

  // Any index is safe, whatever the batch holds.
  SPARSEMLA_PORTABLE PoolTask at(const AppendPooledProblem& problem, int32_t index) const {
    const Owner owner = owner_of(problem, index);
    return at(problem, index, owner, tail_slot_of(problem, owner.index));
  }

  SPARSEMLA_PORTABLE PoolTask at(const AppendPooledProblem& problem, int32_t index, const Owner& owner,
                                 int32_t tail_slot) const {
    if (tail_slot < 0 || tail_slot >= problem.tail_slot_count) return {};
    const Request found = owner.request(problem.batch);
    const PooledRequest request{found, tail_slot, new_positions(found, problem.rows)};
    if (request.fresh.empty()) return {};
    const int32_t first_pool = kpool_.quotient(request.fresh.begin);
    const int32_t step = index - first_task(problem, owner.index, owner.words.first_row);
    if (step < 0 || step > kpool_.quotient(request.fresh.end - 1) - first_pool) return {};
    const int32_t first = (first_pool + step) * kpool_.value();
    return {request, first_pool + step, first, min_of(request.fresh.end - first, kpool_.value())};
  }

 private:
  static constexpr int32_t kSpare = 2;

  SPARSEMLA_PORTABLE int32_t first_task(const AppendPooledProblem& problem, int32_t request, int32_t first_row) const {
    return kpool_.quotient(clamp_to(first_row, 0, problem.rows)) + kSpare * request;
  }

  Divisor kpool_;
  int32_t count_;
  float guess_slope_;
  float guess_base_;
};

}  // namespace sparsemla::gpu::cache
