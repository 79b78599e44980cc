// One thread's share of a task of append_pooled: 16 bytes of channels, of a slice of the pool's members.
#pragma once

#include <cstdint>

#include "backends/cuda/cache/pooling.cuh"

namespace sparsemla::gpu::cache {

// kType is that of the keys, the gates and the tail. Members count from the pool's first token, so those that overlap
// the pool before are negative.
template <DType kType, bool kAligned>
class PoolSlice {
 public:
  __device__ __forceinline__ PoolSlice(const TaskRows& rows, Range members, uint32_t channel)
      : rows_(rows), members_(members.intersect({-rows.task.first, rows.task.members})), channel_(channel) {}

  __device__ __forceinline__ void pool(PoolMeans<kType>& means) const {
#pragma unroll 1
    for (int32_t member = members_.begin; member < members_.end; member += kRoundMembers) {
      if (!rows_.problem.gated()) {
        add_equally(member, means);
      } else if (const int32_t left = members_.end - member; kAligned && left >= kRoundMembers) {
        add_gated<kRoundMembers>(member, kRoundMembers, means);
      } else if (kAligned && left == kRoundMembers / 2) {
        add_gated<kRoundMembers / 2>(member, kRoundMembers / 2, means);
      } else {
        add_gated<kRoundMembers>(member, left, means);
      }
    }
  }

  // Comes after `pool`, as it overwrites what that reads.
  __device__ __forceinline__ void update_tail() const {
    if (members_.empty()) return;
    const int32_t first = rows_.task.first;
    const int32_t first_new = rows_.task.request.fresh.begin - first;
    const int32_t first_kept = rows_.oldest_kept() - first;
    const Range displaced = members_.intersect({members_.begin, min(first_new, first_kept)});
    const Range kept = members_.intersect({max(max(first_new, first_kept), 0), members_.end});
    const int32_t copies = displaced.size() + (kept.size() << static_cast<int>(rows_.problem.overlap));
#pragma unroll 1
    for (int32_t done = 0; done < copies; done += kRoundMembers) {
      copy_to_tail(copies - done, [&](int next) {
        const int32_t copy = done + next - displaced.size();
        return copy < 0 ? in_place_of(displaced.end + copy) : half_of(kept.begin, copy);
      });
    }
  }

 private:
  using Own = Member<kType, kAligned>;
  using Stored = typename Own::Stored;
  using Biases = StoredChunk<DType::kFloat32, kChannelsOf<kType>>;

  // Within a token. The members that overlap give their first halves.
  __device__ __forceinline__ uint32_t channel_in(bool first_half) const {
    return rows_.problem.overlap && !first_half ? channel_ + rows_.problem.cache.layout.width() : channel_;
  }

  // Adds up to kMembers of `count` members. It is much shorter if that count is a constant.
  template <int kMembers>
  __device__ __forceinline__ void add_gated(int32_t first, int32_t count, PoolMeans<kType>& means) const {
    const AppendPooledProblem& problem = rows_.problem;
    Own members[kMembers];
#pragma unroll
    for (int next = 0; next < kMembers; ++next) {
      const int32_t member = first + min(next, count - 1);
      members[next] = Own::load(rows_.source(rows_.task.first + member), channel_in(member < 0));
    }
    means.template add<false>(members, count, [&](int next) {
      const int32_t member = first + next;
      if (problem.ape.data == nullptr) return Biases{};
      return Biases::template load<kAligned>(problem.ape.row(member < 0 ? member + problem.kpool : member),
                                             channel_in(member < 0));
    });
  }

  __device__ __forceinline__ void add_equally(int32_t first, PoolMeans<kType>& means) const {
    Stored keys[kRoundMembers];
#pragma unroll
    for (int next = 0; next < kRoundMembers; ++next) {
      const int32_t member = min(first + next, members_.end - 1);
      keys[next] = Stored::template load<kAligned>(rows_.source(rows_.task.first + member).key, channel_in(member < 0));
    }
#pragma unroll
    for (int next = 0; next < kRoundMembers; ++next) {
      if (first + next < members_.end) means.add_equally(keys[next]);
    }
  }

  // A half of a new token that goes to the tail. Without overlap the second half is all of it.
  struct Half {
    int32_t position = -1;  // Of no token.
    bool is_first = false;
  };

  // What overwrites the half that this thread has read from the tail.
  __device__ __forceinline__ Half in_place_of(int32_t member) const { return {rows_.replacement(member), member < 0}; }

  // Counts the halves from a new member on. One whose ring entry a pool reads is left to that pool.
  __device__ __forceinline__ Half half_of(int32_t first, int32_t count) const {
    const AppendPooledProblem& problem = rows_.problem;
    const int32_t member = first + (problem.overlap ? count >> 1 : count);
    const bool is_first = problem.overlap && count % 2 == 0;
    if (!rows_.is_saved_to_tail(member, problem.kpool, is_first ? problem.kpool : 0)) return {};
    return {rows_.task.first + member, is_first};
  }

  // Up to a round of the halves that `half_at` gives. All loads come before the stores, so that they overlap.
  template <class HalfAt>
  __device__ __forceinline__ void copy_to_tail(int32_t count, const HalfAt& half_at) const {
    const bool gated = rows_.problem.gated();
    Half halves[kRoundMembers];
    Own tokens[kRoundMembers] = {};
#pragma unroll
    for (int next = 0; next < kRoundMembers && next < count; ++next) {
      const auto [position, is_first] = halves[next] = half_at(next);
      if (position < 0) continue;
      const TokenRows from = rows_.in_arguments(position);
      tokens[next].key = Stored::template load<kAligned>(from.key, channel_in(is_first));
      if (gated) tokens[next].gate = Stored::template load<kAligned>(from.gate, channel_in(is_first));
    }
#pragma unroll
    for (int next = 0; next < kRoundMembers && next < count; ++next) {
      const auto [position, is_first] = halves[next];
      if (position < 0) continue;
      const TokenRows to = rows_.in_tail(position);
      tokens[next].key.template store<kAligned>(to.key, channel_in(is_first));
      if (gated) tokens[next].gate.template store<kAligned>(to.gate, channel_in(is_first));
    }
  }

  const TaskRows& rows_;
  Range members_;
  uint32_t channel_;
};

}  // namespace sparsemla::gpu::cache
