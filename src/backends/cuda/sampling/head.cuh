// For a row that neither top_k nor min_p cuts short, the first pass keeps the head of the distribution in shared
// memory, and adds up the rest, the tail, in f32. Where the head ends affects the time, and never the token.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/ptx/partition.cuh"
#include "backends/cuda/sampling/passes.cuh"
#include "backends/cuda/sampling/storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// The head has a column for each lane, which all warps append to. So neither the counters nor the entries share banks.
// It takes the place of the tile cache.
struct HeadRow {
  float values[kWarpSize];
  uint16_t tags[kWarpSize];  // The tile within the slice, times kLaneValues, plus the lane's index of the value.
};
static_assert(sizeof(HeadRow) == kHeadRowBytes);

template <class T>
__device__ __forceinline__ HeadRow* head_rows() {
  return reinterpret_cast<HeadRow*>(cached_tile<T>(0));
}

template <class T>
__device__ __forceinline__ uint32_t position_of_tag(uint32_t tag) {
  return (storage().slice.first_tile + tag / kLaneValues) * kTileSize + PackedTile<T>::lane_offset() +
         PackedTile<T>::offset(tag % kLaneValues);
}

__device__ __forceinline__ bool wants_head() {
  const Filters& filters = storage().filters;
  return filters.top_k == 0 && isnan(filters.log_min_p) && filters.softmax.tempering().gain == 1.0F;
}

// The tiles of the slice that lie wholly within the row, counted from its first tile.
struct WholeTiles {
  int begin;
  int end;

  __device__ static WholeTiles of(const RowSlice& slice) {
    return {slice.partial_tiles[0] == slice.first_tile ? 1 : 0,
            slice.tiles - (slice.partial_tiles[1] == slice.first_tile + slice.tiles - 1 ? 1 : 0)};
  }
};

// The head starts at `low`, and moves up to `high` in a column that is nearly full.
struct HeadFloors {
  float low;
  float high;
};

// About 0.6 / n of a row lies above the mean of the maxima of n logits, and the plan has chosen n to suit the room. The
// least of the warps' maxima has a fifth as many above it. Ends with a barrier.
template <class T, int kCount, class Hidden>
__device__ __forceinline__ HeadFloors sample_head_floors(const PackedTile<T> (&tiles)[kCount], Hidden hidden_of) {
  Storage& shared = storage();
  const int samples = shared.slice.partition.head_samples;
  float best = -FLT_MAX;
  float best_sample = 0.0F;
#pragma unroll
  for (int tile = 0; tile < kCount; ++tile) {
    const uint32_t hidden = hidden_of(tile);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      best = fmaxf(best, visible_value(tiles[tile], hidden, i));
      if (i % 2 == 1 && tile * kLaneValues + i < samples) best_sample = best;
    }
  }
  const Key best_key = Minimum::of_warp(key_of(best));
  const float share = sum_of_lanes<kWarpSize>(best_sample * (1.0F / kThreads));
  if (lane_index() == 0) shared.head.samples[warp_index()] = {share, __uint_as_float(best_key)};
  __syncthreads();
  const float2 sample = shared.head.samples[lane_index() % kWarps];
  const float high = value_of(warp_max(__float_as_uint(sample.y)));
  return {fmaxf(fminf(sum_of_lanes<kWarps>(sample.x), high), -FLT_MAX), high};
}

// Each thread's share of the tail, in units of the weight of Head::tail_unit. It is NaN if a logit is.
__device__ __forceinline__ float* tail_weights() { return reinterpret_cast<float*>(storage().list); }

// Splits tiles into head and tail, and finds what the first pass finds.
template <class T>
class HeadSplitter {
 public:
  __device__ HeadSplitter(HeadFloors floors, float rate)
      : floor_(floors.low), high_(floors.high), rate_(rate), offset_(-floors.high * rate) {}

  // A head is of no use in a flat row, and a large offset would leave the exponents too few bits.
  __device__ bool is_worthwhile() const { return (high_ - floor_) * rate_ > 0.5F && fabsf(offset_) < 0x1p20F; }

  __device__ void add(const PackedTile<T>& tile, int local) {
    raw_sums_.add(tile, local);
    const uint32_t hidden = hidden_values<T>(local);
    float values[kLaneValues];
    float best = -kInfinity;
    uint32_t count = 0;
    float weight = lost_;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      values[i] = visible_value(tile, hidden, i);
      best = fmaxf(best, values[i]);
      const float term = ptx::exp2_approx(__fmaf_rn(values[i], rate_, offset_));
      ptx::count_or_add(values[i], floor_, count, term, weight);
    }
    const float total = weight_ + weight;  // Kahan's sum, since a thread may have hundreds of tiles.
    lost_ = weight - (total - weight_);
    weight_ = total;
    start_ = atomicAdd(&shared_.head.lengths[lane_index()], count);
    const Key key = Minimum::of_warp(key_of(best));
    best_key_ = min(best_key_, key);
    ptx::red_min_if(lane_index() == 0, shared_address(&shared_.segment_keys[local >> segment_shift_]), key);

    const float floor = start_ > last_start_ ? kNaN : floor_;  // A full column takes nothing.
    SharedAddress value_at = first_value_ + start_ * static_cast<uint32_t>(sizeof(HeadRow));
    SharedAddress tag_at = value_at + tag_distance_;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      ptx::append_if_reaches<sizeof(HeadRow)>(values[i], floor, local * kLaneValues + i, value_at, tag_at);
    }
    if (start_ > last_start_ - last_start_ / 8) floor_ = high_;
  }

  // The floor joins `slice_stats`, as +inf if the head has overflowed. The worst logits are not looked for.
  __device__ void finish() const {
    raw_sums_.finish();
    const Key floor_key = Minimum::of_warp(key_of(start_ > last_start_ ? kInfinity : floor_));
    const uint32_t lowest = lane_index() == 1 ? ~key_of(-FLT_MAX) : ~key_of(-kInfinity);
    const uint32_t mine = lane_index() == 0 ? best_key_ : lane_index() == 3 ? floor_key : lowest;
    if (lane_index() < 4) atomicMin(&shared_.slice_stats.x + lane_index(), mine);
    const float rounding = __fmaf_rn(high_, rate_, offset_);
    tail_weights()[threadIdx.x] = weight_ * ptx::exp2_approx(-rounding);
    if (threadIdx.x == 0) shared_.head.tail_unit = high_;
  }

 private:
  Storage& shared_ = pinned_shared_storage<Storage>();
  const int segment_shift_ = shared_.slice.partition.segment_shift;
  const uint32_t last_start_ = shared_.slice.partition.head_rows - kLaneValues;
  uint32_t start_ = 0;  // Of this lane's last entries in its column.
  const SharedAddress first_value_ = shared_address(&head_rows<T>()->values[lane_index()]);
  const uint32_t tag_distance_ = shared_address(&head_rows<T>()->tags[lane_index()]) - first_value_;
  float floor_;
  float high_;
  float rate_;
  float offset_;
  float weight_ = 0.0F;
  float lost_ = 0.0F;
  RawSums<T> raw_sums_;
  Key best_key_ = key_of(-kInfinity);
};

// The first pass of a row that wants a head. Returns false, having done nothing of it, if this CTA's samples speak
// against one.
template <class T>
__device__ __noinline__ bool first_pass_with_head() {
  constexpr int kInFlight = PackedTile<T>::kVectors > 1 ? 3 - kFewerInFlight<T> : 4 - kIsAdjusted<T>;
  Storage& shared = storage();
  const WholeTiles whole = WholeTiles::of(shared.slice);
  if (whole.begin >= whole.end) return false;
  const uint4* first = shared.slice.aligned_row + int64_t{shared.slice.first_tile} * PackedTile<T>::kTileVectors;
  const auto* lane_start = reinterpret_cast<const char*>(first + lane_index());
  PackedTile<T> tiles[kInFlight];
  const auto fetch = [&](int stage, int local) {
    const uint32_t offset = min(local, whole.end - 1) * static_cast<uint32_t>(kTileSize * sizeof(T));
    tiles[stage].load_global(reinterpret_cast<const uint4*>(lane_start + offset));
  };
  int local = whole.begin + __shfl_sync(kAllLanes, warp_index(), 0);
#pragma unroll
  for (int stage = 0; stage < kInFlight; ++stage) fetch(stage, local + stage * kWarps);
  if (warp_index() == 0) shared.head.lengths[lane_index()] = 0;
  shared.root.clear();
  const HeadFloors floors = sample_head_floors(
      tiles, [&](int stage) { return hidden_values<T>(min(local + stage * kWarps, whole.end - 1)); });
  HeadSplitter<T> splitter(floors, shared.filters.softmax.tempering().rate);
  if (!splitter.is_worthwhile()) return false;
  if (threadIdx.x == 0) shared.slice.partition.cached_tiles = 0;

#pragma unroll 1
  while (local < whole.end) {
#pragma unroll
    for (int stage = 0; stage < kInFlight; ++stage, local += kWarps) {
      if (local >= whole.end) break;
      splitter.add(tiles[stage], local);
      fetch(stage, local + kInFlight * kWarps);
    }
  }
#pragma unroll 1
  for (int edge = 0; edge < 2; ++edge) {
    local = shared.slice.partial_tiles[edge] - shared.slice.first_tile;
    if (local < 0 || local >= shared.slice.tiles || local % kWarps != warp_index()) continue;
    tiles[0].load(shared.partial_tiles[edge]);
    splitter.add(tiles[0], local);
  }
  splitter.finish();
  return true;
}

}  // namespace sparsemla::gpu::sampling
