// Forms the union of a token group's lists, in ascending order. Shared memory has a byte for each key of a window, in
// which each token sets its bit. So a list may be in any order.
#include <algorithm>

#include "backends/cuda/attention/sharing/sharing.h"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int32_t kWindowUnit = kThreads * sizeof(uint4);
constexpr int32_t kMostWindowKeys = 48 << 10;
constexpr int32_t kMostWindows = 64;  // Each reads the lists again.

struct Counts {
  int32_t listed = 0;  // The lists' entries that name a key.
  int32_t bits = 0;
  int32_t keys = 0;
};

// All threads of a CTA construct one and call its methods.
class Group {
 public:
  __device__ Group(const SharingParams& params, const Token& first, int32_t tokens)
      : params_(params),
        keys_(params.problem.keys),
        first_(first),
        tokens_(tokens),
        to_(params.unions.row(first.row())) {}

  __device__ int32_t length_of(int32_t member) const {
    return first_.is_padding() ? 0 : keys_.list_length(first_.request, first_.row() + member);
  }

  // Fails if a list repeats a key, which must then count twice. It gives up once the union is too long to pay, or the
  // start of the lists has hardly a key in common.
  __device__ bool unite(Counts& all) const {
    const int32_t places = tokens_ * keys_.columns;
    const float most = (params_.apart_cost.of(tokens_, places) - params_.wide_cost.item) / params_.wide_cost.key;
    const int32_t end = limit_of(tokens_ - 1);
    if (end > kMostWindows * kMostWindowKeys) return false;
    const int32_t window_keys = min(round_up(end, kWindowUnit), kMostWindowKeys);
    const Range own{warp_index() * (window_keys / kWarps), (warp_index() + 1) * (window_keys / kWarps)};
    for (int32_t first_key = 0; first_key < end; first_key += window_keys) {
      for (int32_t key = own.begin + lane_index() * 16; key < own.end; key += kWarpSize * 16) piece(key) = {};
      __syncthreads();
      Counts counts{.listed = mark({first_key, first_key + window_keys})};
      __syncthreads();
      count(own, counts);
      const int32_t before = add_up(counts, all);
      const bool disjoint = all.listed > places / 8 && all.listed - all.keys < all.listed / 16;
      if (all.bits != all.listed || static_cast<float>(all.keys) > most || disjoint) return false;
      write(own, first_key, to_ + before);
      __syncwarp();
    }
    return true;
  }

  // Writes the first token's list as a union of its own, with a 0 for each entry that names no key. Returns how many of
  // the thread's entries do name one.
  __device__ int32_t copy() const {
    const int32_t length = length_of(0);
    int32_t listed = 0;
    for_each_index(0, static_cast<int32_t>(threadIdx.x), kThreads, [&](int32_t place, int32_t index, bool named) {
      if (place < length) to_[place] = named ? index | 1 << kUnionIndexBits : 0;
      listed += named ? 1 : 0;
    });
    return listed;
  }

  // Adds all threads' counts to `all`. Returns the keys that it had, and those of the lower warps. A barrier must
  // separate two calls.
  __device__ static int32_t add_up(const Counts& own, Counts& all) {
    __shared__ int3 of_warps[kWarps];
    const int3 of_warp{warp_sum(own.listed), warp_sum(own.bits), warp_sum(own.keys)};
    if (lane_index() == 0) of_warps[warp_index()] = of_warp;
    __syncthreads();
    const int3 other = lane_index() < kWarps ? of_warps[lane_index()] : int3{};
    const int32_t before = all.keys + warp_sum(lane_index() < warp_index() ? other.z : 0);
    all = {all.listed + warp_sum(other.x), all.bits + warp_sum(other.y), all.keys + warp_sum(other.z)};
    return before;
  }

 private:
  __device__ static uint8_t* window() { return &shared_storage<uint8_t>(); }
  __device__ static uint4& piece(int32_t key) { return *reinterpret_cast<uint4*>(window() + key); }

  __device__ int32_t limit_of(int32_t member) const {
    if (first_.is_padding()) return 0;
    const int32_t limit = keys_.index_limit(first_.request);
    return params_.problem.mask.shows_all() ? limit : min(limit, first_.visible() + member);
  }

  // Calls `visit(place, index, whether it names a key)` for every `step`-th place, and for some past the list's end.
  template <class Visit>
  __device__ void for_each_index(int32_t member, int32_t first_place, int32_t step, const Visit& visit) const {
    constexpr int kInFlight = 8;
    const int32_t* indices = keys_.indices.row(first_.row() + member);
    const int32_t length = length_of(member);
    const auto limit = static_cast<uint32_t>(limit_of(member));
#pragma unroll 1
    for (int32_t place = first_place; place < length; place += kInFlight * step) {
      int32_t loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = ptx::load_or(place + i * step < length, indices + place + i * step, -1);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(place + i * step, loaded[i], static_cast<uint32_t>(loaded[i]) < limit);
    }
  }

  // The warps take the tokens in turn. Returns how many entries the thread marked.
  __device__ int32_t mark(Range keys) const {
    const int32_t member = warp_index() % tokens_;
    const int32_t warps = ceil_div(kWarps - member, tokens_);
    int32_t marked = 0;
    for_each_index(member, warp_index() / tokens_ * kWarpSize + lane_index(), warps * kWarpSize,
                   [&](int32_t /*place*/, int32_t index, bool named) {
                     if (!named || !keys.contains(index)) return;
                     const auto key = static_cast<uint32_t>(index - keys.begin);
                     atomicOr(reinterpret_cast<uint32_t*>(window()) + key / 4, 1U << (key % 4 * 8 + member));
                     ++marked;
                   });
    return marked;
  }

  // A bit for each byte that is not 0. The multiplication makes the top bits of four bytes adjacent.
  __device__ static uint32_t marked_keys(const uint4& bytes) {
    uint32_t marked = 0;
    for (const uint32_t word : {bytes.w, bytes.z, bytes.y, bytes.x})
      marked = __funnelshift_l(((word | ((word & 0x7F7F7F7F) + 0x7F7F7F7F)) & 0x80808080) * 0x00204081, marked, 4);
    return marked;
  }

  __device__ static void count(Range own, Counts& counts) {
    for (int32_t key = own.begin + lane_index() * 16; key < own.end; key += kWarpSize * 16) {
      const uint4 bytes = piece(key);
      counts.bits += __popc(bytes.x) + __popc(bytes.y) + __popc(bytes.z) + __popc(bytes.w);
      counts.keys += __popc(marked_keys(bytes));
    }
  }

  __device__ static void write(Range own, int32_t first_key, int32_t* to) {
    for (int32_t first = own.begin + lane_index() * 16; first < own.end; first += kWarpSize * 16) {
      uint32_t marked = marked_keys(piece(first));
      const int32_t through_lane = warp_prefix_sum(__popc(marked));
      for (int32_t* next = to + through_lane - __popc(marked); marked != 0; marked &= marked - 1) {
        const int32_t key = first + __ffs(static_cast<int>(marked)) - 1;
        *next++ = (first_key + key) | window()[key] << kUnionIndexBits;
      }
      to += __shfl_sync(kAllLanes, through_lane, kWarpSize - 1);
    }
  }

  const SharingParams& params_;
  const KeysView& keys_;
  const Token first_;
  const int32_t tokens_;
  int32_t* const to_;
};

// A writer's scales are all powers of two, or hardly any are. So the first tells whether a copy is worth trying.
__device__ bool may_be_exact_in_bf16(const CacheView& cache, const Token& token) {
  if (token.is_padding()) return false;
  const Entry entry = cache.logical_entry(token.request.index, 0);
  return entry.valid() && (__float_as_uint(cache.group_scale(entry, 0)) & 0x7FFFFF) == 0;
}

__device__ void unite_group(const SharingParams& params, const Token& first, int32_t tokens) {
  const Group group(params, first, tokens);
  const auto member = static_cast<int32_t>(threadIdx.x);
  const auto saving_of = [&](int32_t count, const Counts& counts) {
    return static_cast<int32_t>(params.apart_cost.of(count, counts.listed) - params.wide_cost.of(1, counts.keys));
  };
  const int32_t request = max(first.request.index, 0);
  const bool may_go_wide = !params.dequantizes() || (first.request.length() <= params.copy.slots() &&
                                                     may_be_exact_in_bf16(params.problem.keys.cache, first));
  if (Counts counts; may_go_wide && tokens > 1 && group.unite(counts) && saving_of(tokens, counts) > 0) {
    if (member == 0) params.groups[first.row()] = {first, tokens, counts.keys};
    if (member < tokens)
      params.sharing_rows[first.row() + member] = {request, member == 0 ? tokens : 0, saving_of(tokens, counts),
                                                   group.length_of(member)};
    return;
  }

  // A token goes to the wide kernel alone only if its heads fill it.
  bool goes_wide = may_go_wide && params.group_tokens == 1;
  Counts all;
  if (goes_wide) {
    const int32_t listed = group.copy();
    Group::add_up({.listed = listed, .keys = listed}, all);
    goes_wide = saving_of(1, all) > 0;
  }
  if (member >= tokens) return;
  params.groups[first.row() + member] = {{first.request, first.index + member}, 1, group.length_of(member)};
  params.sharing_rows[first.row() + member] = {goes_wide ? request : -1, 1, saving_of(1, all), group.length_of(member)};
}

// Starts the lists on their way to L2, while the rows' requests are looked up.
__device__ void prefetch_lists(const KeysView& keys, Range rows) {
  constexpr int kLineWords = 32;
  for (int32_t row = rows.begin + warp_index() / 2; row < rows.end; row += kWarps / 2) {
    for (int32_t place = threadIdx.x % (2 * kWarpSize) * kLineWords; place < keys.columns;
         place += 2 * kWarpSize * kLineWords)
      ptx::prefetch_l2(keys.indices.row(row) + place);
  }
}

// A CTA takes `group_tokens` rows. They make several groups if they are not of one request.
__global__ void __launch_bounds__(kThreads, 4) unite_lists_kernel(const __grid_constant__ SharingParams params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  int32_t row = params.rows.begin + static_cast<int32_t>(blockIdx.x) * params.group_tokens;
  const int32_t end = min(row + params.group_tokens, params.rows.end);
  prefetch_lists(params.problem.keys, {row, end});
  while (row < end) {
    Token first = find_token(params.problem.batch, row);
    if (!first.request.valid()) first.request.first_row = row;
    const int32_t tokens = first.is_padding() ? 1 : min(end - row, first.request.new_tokens - first.index);
    unite_group(params, first, tokens);
    __syncthreads();
    row += tokens;
  }
}

}  // namespace

Status unite_lists(const Launch& launch, const SharingParams& params) {
  const int32_t window_keys = std::min(round_up(params.problem.keys.cache.capacity(), kWindowUnit), kMostWindowKeys);
  const Grid grid{ceil_div(params.rows.size(), params.group_tokens), kThreads,
                  params.group_tokens > 1 ? window_keys : 0};
  return launch_kernel<unite_lists_kernel>(launch, grid, params);
}

}  // namespace sparsemla::gpu::attention
