// How append_pooled divides its work. A share is one pool that a request's new tokens touch, complete or not.
//
// The host does not know the lengths, so request b owns the shares from row_offsets[b] / kpool + 2 * b on. That is
// enough, as S tokens touch at most S / kpool + 2 pools, and it leaves at most two shares of a request empty.
#pragma once

#include <cstdint>

#include "backends/problems/cache.h"
#include "core/divisor.h"
#include "core/portable.h"

namespace sparsemla::gpu::rowwise {

struct PoolShare {
  PooledRequest request;
  int32_t pool = 0;
  int32_t first = 0;    // The position of the pool's first member.
  int32_t members = 0;  // Those that exist after this call, earlier ones included. None in an empty share.
};

class PoolShares {
 public:
  explicit PoolShares(const AppendPooledProblem& problem)
      : kpool_(problem.kpool), count_(problem.rows / problem.kpool + kSpare * problem.batch.requests) {
    const double requests = problem.batch.requests;
    const double per_share = requests / (static_cast<double>(problem.rows) / problem.kpool + kSpare * requests);
    guess_slope_ = static_cast<float>(per_share);
    guess_base_ = static_cast<float>(per_share * (1.0 - 0.5 / problem.kpool));
  }

  int32_t count() const { return count_; }

  // Any index is safe, whatever the batch holds.
  SPARSEMLA_PORTABLE PoolShare at(const AppendPooledProblem& problem, int32_t index) const {
    const BatchView& batch = problem.batch;
    // The guess is right if all requests have equally many rows, as in decoding. Then memory is awaited only once.
    int32_t owner =
        min_of(static_cast<int32_t>(static_cast<float>(index) * guess_slope_ + guess_base_), batch.requests - 1);
    Owner found = read_owner(problem, owner);
    if (!found.shares.contains(index)) {
      if (index >= count_) return {};
      owner = 0;
      for (int32_t high = batch.requests; high - owner > 1;) {
        const int32_t middle = owner + (high - owner) / 2;
        (first_share(problem, middle) <= index ? owner : high) = middle;
      }
      found = read_owner(problem, owner);
    }
    const PooledRequest request = problem.pooled_request(found.request);
    if (request.fresh.empty()) return {};
    const int32_t first_pool = kpool_.quotient(request.fresh.begin);
    const int32_t step = index - found.shares.begin;
    if (step < 0 || step > kpool_.quotient(request.fresh.end - 1) - first_pool) return {};
    const int32_t first = (first_pool + step) * kpool_.value();
    return {request, first_pool + step, first, min_of(request.fresh.end - first, kpool_.value())};
  }

 private:
  static constexpr int32_t kSpare = 2;

  struct Owner {
    Range shares;
    Request request;
  };

  SPARSEMLA_PORTABLE int32_t first_share(const AppendPooledProblem& problem, int32_t request) const {
    return kpool_.quotient(clamp_to(problem.batch.row_offsets[request], 0, problem.rows)) + kSpare * request;
  }

  SPARSEMLA_PORTABLE Owner read_owner(const AppendPooledProblem& problem, int32_t request) const {
    return {{first_share(problem, request), first_share(problem, request + 1)}, problem.batch.request(request)};
  }

  Divisor kpool_;
  int32_t count_;
  float guess_slope_;
  float guess_base_;
};

}  // namespace sparsemla::gpu::rowwise
