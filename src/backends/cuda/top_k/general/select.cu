// The kernels before and after the general select's top-k.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/general/params.h"
#include "core/pools.h"

namespace sparsemla::gpu::top_k::general {
namespace {

constexpr int kThreads = 256;

// The items of one list. A score above -inf shows that an item is a candidate, and any other leaves it open.
class Items {
 public:
  __device__ __forceinline__ Items(const Params& params, int32_t list)
      : params_(params), list_(list), columns_(params.within, list) {
    const ScoringView& scoring = params.problem.scoring;
    const int32_t row = params.lists.row(list);
    const TokenTiles tiles{params.lists.rows, params.tile_tokens};
    if (tiles.has(scoring.batch, row))
      token_ = tiles.folds() ? scoring.batch.token(row) : guess_token(scoring.batch, row, scoring.rows);
    entries_ = scoring.candidates(token_);
  }

  __device__ __forceinline__ const Token& token() const { return token_; }

  __device__ __forceinline__ Range all() const {
    if (entries_.empty()) return {};
    return block() == 1 ? columns_.of(entries_) : Range{entries_.begin / block(), ceil_div(entries_.end, block())};
  }

  // The logical index of an entry, or a block's id.
  __device__ __forceinline__ int32_t id(int32_t item) const { return block() == 1 ? columns_.entry(item) : item; }

  // The column of its first candidate, or -1.
  __device__ __forceinline__ int32_t first_candidate(int32_t item) const {
    const Range columns = columns_of(item);
#pragma unroll 1
    for (int32_t column = columns.begin; column < columns.end; ++column) {
      if (params_.problem.scoring.is_candidate(token_, columns_.entry(column))) return column;
    }
    return -1;
  }

  // It ignores NaN.
  __device__ __forceinline__ float best_score(int32_t block_id) const {
    Range range = columns_of(block_id);
    const bool by_runs = params_.maxima.data != nullptr;
    if (by_runs) range = {range.begin / kScoreBlock, ceil_div(range.end, kScoreBlock)};
    const float* scores = (by_runs ? params_.maxima : params_.scores).row(list_);
    float best = -kInfinity;
#pragma unroll 8
    for (int32_t at = range.begin; at < range.end; ++at) best = scores[at] > best ? scores[at] : best;
    return best;
  }

  __device__ __forceinline__ bool is_ranked(int32_t item) const {
    return params_.item_scores.row(list_)[item] > -kInfinity;
  }

  // Of a candidate. NaN and -inf tie, so a block with nothing better has the score of its first entry.
  __device__ __forceinline__ float score(int32_t item) const {
    return is_ranked(item) ? params_.item_scores.row(list_)[item] : params_.scores.row(list_)[first_candidate(item)];
  }

 private:
  __device__ __forceinline__ int32_t block() const { return params_.choice.block; }

  __device__ __forceinline__ Range columns_of(int32_t item) const {
    return block() == 1 ? Range{item, item + 1}
                        : columns_.of(entries_.intersect({item * block(), (item + 1) * block()}));
  }

  const Params& params_;
  int32_t list_;
  Columns columns_;
  Token token_;
  Range entries_;
};

// By a whole warp. How many items of `range`, from its start or its end, hold `wanted` candidates; or all of them.
__device__ __forceinline__ int32_t span_of_candidates(const Items& items, Range range, int32_t wanted, bool from_end) {
  if (wanted == 0) return 0;
#pragma unroll 1
  for (int32_t done = 0; done < range.size(); done += kWarpSize) {
    const int32_t offset = done + lane_index();
    const bool counts =
        offset < range.size() && items.first_candidate(from_end ? range.end - 1 - offset : range.begin + offset) >= 0;
    const int32_t through_lane = warp_prefix_sum<int32_t>(counts ? 1 : 0);
    if (const uint32_t enough = __ballot_sync(kAllLanes, through_lane >= wanted); enough != 0)
      return done + __ffs(static_cast<int>(enough));
    wanted -= __shfl_sync(kAllLanes, through_lane, kWarpSize - 1);
  }
  return range.size();
}

__global__ void __launch_bounds__(kThreads) prepare_items_kernel(const __grid_constant__ Params params) {
  const auto list = static_cast<int32_t>(blockIdx.x);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Items items(params, list);
  const Range all = items.all();
  if (params.choice.block > 1) {
    const auto first = static_cast<int32_t>(blockIdx.y * kThreads + threadIdx.x);
#pragma unroll 1
    for (int32_t block = all.begin + first; block < all.end; block += static_cast<int32_t>(gridDim.y) * kThreads)
      params.item_scores.row(list)[block] = items.best_score(block);
  }
  if (blockIdx.y > 0 || warp_index() > 0) return;
  Range inner = all;
  inner.begin += span_of_candidates(items, inner, params.choice.first, false);
  inner.end -= span_of_candidates(items, inner, params.choice.last, true);
  if (lane_index() > 0) return;
  params.inner_starts[list] = inner.begin;
  params.inner_ends[list] = inner.end;
}

// A CTA writes one list's selection, from its first place to its last.
class SelectionWriter {
 public:
  __device__ __forceinline__ SelectionWriter(const Params& params, const Items& items, int32_t list)
      : params_(params),
        items_(items),
        out_(params.choice.out.of(params.lists.row(list), params.lists.group(list))),
        expansion_(has_entries() && params.problem.expand ? params.problem.scoring.kpool.value() : 1) {}

  __device__ __forceinline__ void add_listed(const int32_t* items, int32_t count) {
#pragma unroll 1
    for (auto place = static_cast<int32_t>(threadIdx.x); place < count; place += kThreads)
      write(written_ + place, items[place]);
    written_ += count;
  }

  // All items of `range` that have a score above -inf, and the first `spare` of its other candidates.
  __device__ __forceinline__ void add_range(Range range, int32_t spare, CtaScan<int32_t, kThreads>& scan) {
#pragma unroll 1
    for (int32_t first = range.begin; first < range.end; first += kThreads) {
      const int32_t item = first + static_cast<int32_t>(threadIdx.x);
      const bool ranked = item < range.end && items_.is_ranked(item);
      const bool unranked = item < range.end && !ranked && spare > 0 && items_.first_candidate(item) >= 0;
      // One scan counts both kinds.
      int32_t total = 0;
      const int32_t before = scan.exclusive_sum(ranked ? 1 : (unranked ? 1 << 16 : 0), total);
      if (ranked || (unranked && before >> 16 < spare))
        write(written_ + (before & 0xFFFF) + min(before >> 16, spare), item);
      written_ += (total & 0xFFFF) + min(total >> 16, spare);
      spare -= min(total >> 16, spare);
      __syncthreads();
    }
  }

  // The tail, the padding and the length.
  __device__ __forceinline__ void finish() const {
    const bool has_tail = has_entries() && params_.problem.always_select_tail;
    const Range tail = has_tail ? tail_positions(items_.token(), expansion_) : Range{};
    const int32_t expanded = written_ * expansion_;
    const auto thread = static_cast<int32_t>(threadIdx.x);
    if (thread == 0) *out_.length = expanded + tail.size();
#pragma unroll 1
    for (int32_t place = thread; place < params_.choice.out.columns - expanded; place += kThreads)
      out_.indices[expanded + place] = place < tail.size() ? output_index(tail.begin + place) : -1;
    if (out_.scores == nullptr) return;
#pragma unroll 1
    for (int32_t place = written_ + thread; place < params_.choice.k; place += kThreads)
      out_.scores[place] = -kInfinity;
  }

 private:
  __device__ __forceinline__ bool has_entries() const { return params_.choice.block == 1; }

  __device__ __forceinline__ int32_t output_index(int32_t index) const {
    const CacheView& cache = params_.problem.slots_in;
    const bool to_slots = has_entries() && params_.problem.to_slots;
    return to_slots ? cache.slot_of(cache.logical_entry(items_.token().request.index, index)) : index;
  }

  __device__ __forceinline__ void write(int32_t place, int32_t item) const {
    const int32_t id = items_.id(item);
#pragma unroll 1
    for (int32_t member = 0; member < expansion_; ++member)
      out_.indices[place * expansion_ + member] = output_index(id * expansion_ + member);
    if (out_.scores != nullptr) out_.scores[place] = items_.score(item);
  }

  const Params& params_;
  const Items& items_;
  SelectionRow out_;
  int32_t expansion_;
  int32_t written_ = 0;  // Items.
};

__global__ void __launch_bounds__(kThreads) write_selection_kernel(const __grid_constant__ Params params) {
  __shared__ CtaScan<int32_t, kThreads> scan;
  const auto list = static_cast<int32_t>(blockIdx.x);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Items items(params, list);
  const Range all = items.all();
  const Range inner{params.inner_starts[list], params.inner_ends[list]};
  const int32_t* chosen = params.chosen.row(list);

  SelectionWriter writer(params, items, list);
  writer.add_range({all.begin, inner.begin}, params.choice.first, scan);
  if (params.inner_k == 0 || chosen[params.inner_k - 1] >= 0) {
    writer.add_listed(chosen, params.inner_k);
  } else {
    int32_t spare = params.inner_k;
#pragma unroll 1
    for (int32_t first = 0; first < params.inner_k && chosen[first] >= 0; first += kThreads) {
      const int32_t place = first + static_cast<int32_t>(threadIdx.x);
      spare -= __syncthreads_count(place < params.inner_k && chosen[place] >= 0);
    }
    writer.add_range(inner, spare, scan);
  }
  writer.add_range({inner.end, all.end}, params.choice.last, scan);
  writer.finish();
}

}  // namespace

Status prepare_items(const Params& params, const Launch& launch) {
  constexpr int kWantedCtasPerSm = 8;
  const int32_t filling = ceil_div(kWantedCtasPerSm * device_info(launch.device).sm_count, params.lists.count());
  const int32_t parts = params.choice.block > 1 ? std::clamp(ceil_div(params.items, kThreads), 1, filling) : 1;
  return launch_kernel<prepare_items_kernel>(launch, {dim3(params.lists.count(), parts), kThreads}, params);
}

Status write_selection(const Params& params, const Launch& launch) {
  return launch_kernel<write_selection_kernel>(launch, {dim3(params.lists.count()), kThreads}, params);
}

}  // namespace sparsemla::gpu::top_k::general
