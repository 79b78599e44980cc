// The keys are the MMA's M side and go straight from global memory to registers, 32 for each warp. The CTA's queries
// wait in shared memory. docs/kernels/index_scores.md has the design.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/index_scores/general/fragments.cuh"
#include "backends/cuda/index_scores/general/params.h"
#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/target.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::index_scores::general {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// Four lanes share this many consecutive keys, so that a lane stores 16 bytes of scores.
constexpr int kLaneKeys = 4;
constexpr int kWarpKeys = kWarpSize / 4 * kLaneKeys;

static_assert(kMaxQTiles * kTileColumns <= kThreads, "a thread describes one list");

struct List {
  Range candidates;  // Empty if it needs no scores.
  int32_t row;
  int32_t position;
  float* scores;  // Either may be null.
  float* maxima;
};

template <class Format>
struct QTile {
  float weights[kTileColumns];
  uint4 fragments[Format::kPairs / 4][kWarpSize];
};

template <class Format>
struct Storage {
  List lists[kMaxQTiles * kTileColumns];
  Range warp_entries[kWarps];
  QTile<Format> tiles[kMaxQTiles];  // A launch has room only for those that it uses.
};

// What one CTA scores: some groups of a tile of tokens. Its lists go token after token.
struct Item {
  TokenTile tile;
  Range groups;

  __device__ __forceinline__ int32_t lists(const Params& params) const {
    return tile.rows.size() * params.cta_groups.value();
  }
  __device__ __forceinline__ int32_t row(const Params& params, int list) const {
    return tile.rows.begin + params.cta_groups.quotient(list);
  }
  __device__ __forceinline__ int32_t group(const Params& params, int list) const {
    return groups.begin + params.cta_groups.remainder(list);
  }
  __device__ __forceinline__ bool has(const Params& params, int list) const {
    return list < lists(params) && group(params, list) < groups.end;
  }
};

// A prompt's last tokens have the most keys, so their CTAs come first.
__device__ __forceinline__ Item find_item(const Params& params, Range rows) {
  const ScoringView& scoring = params.job.scoring;
  const TokenTiles tiles{rows, params.tile_tokens};
  const auto cta = static_cast<int32_t>(blockIdx.x);
  const int32_t number = tiles.count(scoring.batch) - 1 - params.tile_ctas.quotient(cta);
  if (number < 0 || rows.empty()) return {};
  const int32_t first_group = params.tile_ctas.remainder(cta) * params.cta_groups.value();
  const Range groups{first_group, min(first_group + params.cta_groups.value(), params.groups.value())};
  if (tiles.folds()) return {tiles.at(scoring.batch, number), groups};
  const int32_t row = rows.begin + number;
  return {{guess_token(scoring.batch, row, scoring.rows).request, {row, row + 1}}, groups};
}

// Returns the entries that any list needs.
template <class Format>
__device__ __forceinline__ Range describe_lists(const Params& params, const ScoreTarget& target, const Item& item,
                                                Storage<Format>& storage) {
  const ScoreJob& job = params.job;
  const auto number = static_cast<int>(threadIdx.x);
  List list{};
  if (item.has(params, number)) {
    const Token token = item.tile.token(item.row(params, number));
    const int32_t group = item.group(params, number);
    const Range candidates = job.scoring.candidates(token);
    if (candidates.size() > job.chunk.most_unscored) list = {candidates, token.row(), token.position()};
    if (!list.candidates.empty() && target.scores.data != nullptr)
      list.scores = target.scores.row(list.row - target.rows.begin) + group * params.group_stride;
    if (!list.candidates.empty() && job.needs_maxima(target, token.request))
      list.maxima = target.maxima.row(Lists{target.rows, params.groups}.of(list.row, group));
  }
  storage.lists[number] = list;
  const Range in_warp{__reduce_min_sync(kAllLanes, list.candidates.empty() ? INT32_MAX : list.candidates.begin),
                      __reduce_max_sync(kAllLanes, list.candidates.end)};
  if (lane_index() == 0) storage.warp_entries[warp_index()] = in_warp;
  __syncthreads();
  Range entries;
#pragma unroll
  for (const Range& each : storage.warp_entries) entries = entries.hull(each);
  return entries.empty() ? Range{} : entries;
}

template <class Format>
__device__ __forceinline__ void load_queries(const Params& params, const Item& item, int units, QTile<Format>* tiles) {
  const ScoringView& scoring = params.job.scoring;
  const int column = lane_index() / 4;
#pragma unroll 1
  for (int number = warp_index(); number < units * params.unit_tiles(); number += kWarps) {
    const int unit = number / params.unit_tiles();
    const int pass = number % params.unit_tiles();
    const int list = params.has_few_heads() ? unit * kTileColumns + column : unit;
    const int in_group = params.has_few_heads() ? pass : pass * kTileColumns + column;
    const bool exists = item.has(params, list) && in_group < params.group_heads;
    const int32_t row = item.row(params, list);
    const int32_t head = item.group(params, list) * params.group_heads + in_group;
    uint32_t pairs[Format::kPairs];
    Format::load_query(exists ? scoring.q.row(row, head) : nullptr, pairs);
    if (lane_index() % 4 == 0)
      tiles[number].weights[column] = exists && scoring.weights.data != nullptr ? scoring.weights.row(row)[head] : 1.0F;
#pragma unroll
    for (int i = 0; i < Format::kPairs; i += 4)
      tiles[number].fragments[i / 4][lane_index()] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
  }
}

// A warp's 32 columns. A lane has kLaneKeys of them, and two columns of each Q tile.
template <class Format>
class KeyRun {
 public:
  __device__ __forceinline__ KeyRun(const CacheView& cache, int32_t request, const Columns& columns, Range wanted,
                                    int32_t first_column)
      : column_(first_column + lane_index() / 4 * kLaneKeys) {
    Entry entries[kLaneKeys];
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key)
      indices_[key] = wanted.contains(column_ + key) ? columns.entry(column_ + key) : -1;
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) entries[key] = cache.logical_entry(request, indices_[key]);
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) keys_[key].load(cache, entries[key]);
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) {
      keys_[key].convert(pairs_[key]);
      if (!entries[key].valid()) indices_[key] = -1;
    }
  }

  // The weighted sums of a unit, for this lane's two columns.
  __device__ __forceinline__ void add_heads(const Params& params, const QTile<Format>* tiles,
                                            float (&sums)[2][kLaneKeys]) const {
    const float floor = params.relu ? 0.0F : -kInfinity;
#pragma unroll 1
    for (int pass = 0; pass < params.unit_tiles(); ++pass) {
      float products[kLaneKeys / 2][4] = {};
#pragma unroll
      for (int i = 0; i < Format::kPairs; i += 4) {
        const uint4 q = tiles[pass].fragments[i / 4][lane_index()];
#pragma unroll
        for (int key = 0; key < kLaneKeys; key += 2) multiply(products[key / 2], key, i, q.x, q.y);
#pragma unroll
        for (int key = 0; key < kLaneKeys; key += 2) multiply(products[key / 2], key, i + 2, q.z, q.w);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int column = lane_index() % 4 * 2 + side;
        // A padding head's zeros would turn an infinite key into NaN.
        if (!params.has_few_heads() && pass * kTileColumns + column >= params.group_heads) continue;
        const float weight = tiles[pass].weights[column];
#pragma unroll
        for (int key = 0; key < kLaneKeys; ++key)
          sums[side][key] = fmaf(weight, ptx::max_nan(products[key / 2][key % 2 * 2 + side], floor), sums[side][key]);
      }
    }
  }

  // By the whole warp, but only the lanes that `store` do so.
  __device__ __forceinline__ void store(const Params& params, const ScoreTarget& target, const List& list, bool stores,
                                        const float (&sums)[kLaneKeys]) const {
    const masks::TreeView& tree = params.job.scoring.tree;
    Chunk<kLaneKeys> scores;
    float largest = -kInfinity;
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) {
      const int32_t index = indices_[key];
      const bool shown =
          list.candidates.contains(index) && (!tree.given() || tree.shows(list.row, list.position, index));
      scores.values[key] = shown ? keys_[key].scaled(sums[key]) : -kInfinity;
      largest = fmaxf(largest, scores.values[key]);
      if (params.scatters && shown && stores) list.scores[index] = scores.values[key];
    }
    if (params.scatters) return;
    stores = stores && column_ < target.columns;
    if (stores && list.scores != nullptr)
      StoredChunk<DType::kFloat32, kLaneKeys>::pack(scores).store<true>(list.scores, column_);
    if (target.maxima.data == nullptr) return;
    largest = max_over_lanes<4, kScoreBlock / kLaneKeys * 4>(largest);
    if (stores && list.maxima != nullptr && column_ % kScoreBlock == 0) list.maxima[column_ / kScoreBlock] = largest;
  }

 private:
  __device__ __forceinline__ void multiply(float (&products)[4], int key, int pair, uint32_t top,
                                           uint32_t bottom) const {
    const uint32_t a[4] = {pairs_[key][pair], pairs_[key + 1][pair], pairs_[key][pair + 1], pairs_[key + 1][pair + 1]};
    ptx::mma_m16n8k16<Format::kMmaType>(products, a, top, bottom);
  }

  int32_t column_;
  int32_t indices_[kLaneKeys];  // -1 for a hole, and for a column that no list needs.
  typename Format::Key keys_[kLaneKeys];
  uint32_t pairs_[kLaneKeys][Format::kPairs];
};

template <class Format>
__global__ void __launch_bounds__(kThreads, Format::kPairs > 16 ? 2 : 3)
    general_scores_kernel(const __grid_constant__ Params params) {
  auto& storage = shared_storage<Storage<Format>>();
  const ScoringView& scoring = params.job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const ScoreTarget target = load_target(params.job.chunk);
  const Item item = find_item(params, target.rows);
  if (item.tile.rows.empty()) return;

  const Columns columns(params.within, Lists{target.rows, params.groups}.of(item.tile.rows.begin, item.groups.begin));
  const Range wanted = columns.of(describe_lists(params, target, item, storage));
  const Range runs{wanted.begin / kWarpKeys, ceil_div(wanted.end, kWarpKeys)};
  const int32_t first_run = runs.begin + static_cast<int32_t>(blockIdx.y) * kWarps;
  if (first_run >= runs.end) return;
  const int units = ceil_div(item.lists(params), params.unit_lists());
  load_queries(params, item, units, storage.tiles);
  __syncthreads();

  const float start = scoring.overruns(item.tile.request) ? kNaN : 0.0F;
#pragma unroll 1
  for (int32_t run = first_run + warp_index(); run < runs.end; run += static_cast<int32_t>(gridDim.y) * kWarps) {
    const KeyRun<Format> keys(scoring.cache, item.tile.request.index, columns, wanted, run * kWarpKeys);
#pragma unroll 1
    for (int unit = 0; unit < units; ++unit) {
      float sums[2][kLaneKeys] = {{start, start, start, start}, {start, start, start, start}};
      __syncwarp();
      keys.add_heads(params, storage.tiles + unit * params.unit_tiles(), sums);
      if (params.has_few_heads()) {
        const List* lists = storage.lists + unit * kTileColumns + lane_index() % 4 * 2;
        keys.store(params, target, lists[0], true, sums[0]);
        keys.store(params, target, lists[1], true, sums[1]);
        continue;
      }
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key) {
        float& sum = sums[0][key];
        sum += sums[1][key];
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
      }
      keys.store(params, target, storage.lists[unit], lane_index() % 4 == 0, sums[0]);
    }
  }
}

template <class Format>
Status launch_format(const Params& params, const Launch& launch) {
  // A starting point that has not been tuned: about two waves, so that requests of unlike lengths even out.
  constexpr int kWantedCtasPerSm = 8;
  const ScoringView& scoring = params.job.scoring;
  const TokenTiles tiles{params.job.chunk.target.rows, params.tile_tokens};
  const int32_t ctas = tiles.count(scoring.batch) * params.tile_ctas.value();
  const int64_t columns = params.within.counts != nullptr ? params.within.ids.stride * params.within.size.value()
                                                          : scoring.cache.capacity();
  const int64_t splits = std::min<int64_t>(ceil_div(kWantedCtasPerSm * device_info(launch.device).sm_count, ctas),
                                           ceil_div(columns, kWarps * kWarpKeys));
  const int units = ceil_div(params.tile_tokens.value() * params.cta_groups.value(), params.unit_lists());
  const auto bytes = sizeof(Storage<Format>) - (kMaxQTiles - units * params.unit_tiles()) * sizeof(QTile<Format>);
  return launch_kernel<general_scores_kernel<Format>>(
      launch, {dim3(ctas, std::max<int64_t>(splits, 1)), kThreads, static_cast<int>(bytes)}, params);
}

template <template <int> class Format>
Status launch_width(const Params& params, const Launch& launch) {
  const int32_t width = params.job.scoring.cache.layout.width();
  if (width == 64) return launch_format<Format<64>>(params, launch);
  return width == 128 ? launch_format<Format<128>>(params, launch) : launch_format<Format<256>>(params, launch);
}

}  // namespace

Status score(const Params& params, const Launch& launch) {
  const Layout& layout = params.job.scoring.cache.layout;
  if (layout.quantized.channels == 0) return launch_width<Bf16Format>(params, launch);
  if (layout.quantized.dtype == DType::kFloat4E2M1) return launch_format<E2m1Format>(params, launch);
  return layout.width() == 32 ? launch_format<E4m3Format<32>>(params, launch)
                              : launch_width<E4m3Format>(params, launch);
}

}  // namespace sparsemla::gpu::index_scores::general
