// Where the members of a share are read, and which of them go to the tail.
//
// Only a request's first pool reads the tail. The ring entries that it reads are rewritten by its own threads, after
// they have read them, and every other entry by the token that belongs there. So no two threads race for any byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/cache/destination.cuh"
#include "backends/cuda/cache/pool_shares.h"

namespace sparsemla::gpu::rowwise {

struct alignas(16) TokenRows {
  std::byte* key;
  std::byte* gate;
};

struct ShareRows {
  const AppendPooledProblem& problem;
  const Divisor& ring;
  PoolShare share;

  __device__ __forceinline__ bool complete() const { return share.members == problem.kpool; }
  __device__ __forceinline__ bool is_new(int32_t position) const { return position >= share.request.fresh.begin; }

  // Past the last member, it is repeated.
  __device__ __forceinline__ int32_t position_of(int32_t member) const {
    return share.first + min(member, share.members - 1);
  }

  __device__ __forceinline__ TokenRows in_tail(int32_t position) const {
    const auto slot = static_cast<uint32_t>(share.request.tail_slot);
    std::byte* key = problem.tail.row(slot, kKeyPlane, static_cast<uint32_t>(ring.remainder(position)));
    return {key, key + problem.tail.strides[1]};
  }

  __device__ __forceinline__ TokenRows in_arguments(int32_t position) const {
    const Request& request = share.request.request;
    const auto row = static_cast<uint32_t>(request.first_row + (position - request.cached));
    return {problem.keys.row(row), problem.gates.row(row)};
  }

  __device__ __forceinline__ TokenRows source(int32_t position) const {
    return is_new(position) ? in_arguments(position) : in_tail(position);
  }

  __device__ __forceinline__ EntryLookup lookup() const {
    return complete() ? EntryLookup(problem.cache, share.request.request.index, share.pool) : EntryLookup();
  }

  __device__ __forceinline__ int32_t oldest_kept() const { return share.request.fresh.end - problem.ring; }
  __device__ __forceinline__ bool reaches_tail() const { return share.first + share.members > oldest_kept(); }

  // Whether a member is the last token for its ring entry, and the request's first pool does not read that entry.
  __device__ __forceinline__ bool is_remembered(int32_t member, int32_t kpool) const {
    if (member >= share.members) return false;
    const int32_t position = share.first + member;
    const int32_t carried = share.request.fresh.begin % kpool;
    return position >= oldest_kept() && ring.remainder(position - (share.request.fresh.begin - carried)) >= carried;
  }

  // How many of the members that it reads from the tail give way to new tokens. Only a first pool has any.
  __device__ __forceinline__ int32_t replaced() const {
    return max(min(share.request.fresh.begin, oldest_kept()), share.first) - share.first;
  }

  // The position of the token that takes such a member's ring entry.
  __device__ __forceinline__ int32_t replacement(int32_t member) const {
    const int32_t old = share.first + member;
    return old + ring.quotient(share.request.fresh.end - 1 - old) * problem.ring;
  }
};

}  // namespace sparsemla::gpu::rowwise
