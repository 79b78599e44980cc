#include "backends/cuda/sampling/plan.h"

#include <algorithm>
#include <string>

#include "backends/cuda/runtime/device.h"

namespace sparsemla::gpu::sampling {
namespace {

// What every GPU from sm_80 on gives a CTA.
constexpr int kPortableBytes = 99 << 10;

// Two such CTAs fit on a Hopper SM, and leave it some L1 cache.
constexpr int kPairedBytes = 80 << 10;

// Two such CTAs leave a Hopper SM 60 KiB of L1 cache, and hold the candidates of a top_k of 5,000.
constexpr int kCandidateCtaBytes = 97 << 10;

// The different tokens of a few thousand. More would take the room of the candidates and the tile cache.
constexpr int kMaxSharedEdits = 2048;

// With a segment's rounding, a CTA has at most this many tiles.
constexpr int kMaxAdjustedTiles = kMaxAdjustedVocabulary / kTileSize + 3;
static_assert(kAdjustedStorageBytes + (kMaxAdjustedTiles * kAdjustedTileBytes) <= kCandidateCtaBytes);

struct ClusterShape {
  int size = 1;
  int shared_bytes = 0;  // The most that a CTA may take. What the storage leaves of it is for the tile cache.
};

// Enough for a row of any alignment.
int32_t row_tiles(const SampleProblem& problem) {
  const int64_t most_lead = 16 / size_of(problem.logits.dtype) - 1;
  return static_cast<int32_t>(ceil_div(problem.vocabulary + most_lead, kTileSize));
}

// A row that top_k does not cut short is read several times, so it gains more from a tile cache than it loses to a
// cluster.
bool reads_rows_again(const SampleProblem& problem) {
  const bool has_top_k = problem.top_k.values != nullptr || problem.top_k.value > 0;
  const bool greedy = problem.temperature.values == nullptr && problem.temperature.value <= 0.0F;
  return !has_top_k && !greedy && (problem.top_p.values != nullptr || problem.top_p.value < 1.0F);
}

// The largest cluster with which all rows run at once and every warp has about two tiles. A tile cache pays only while
// each CTA has an SM to itself, or for long rows that are read again.
ClusterShape choose_cluster(const SampleProblem& problem, const Arch& arch, int device, const ClusterCounts& fitting) {
  const DeviceInfo& info = device_info(device);
  const int useful = std::max(row_tiles(problem) / (2 * kWarps - 1), 1);
  int size = std::min({info.sm_count / problem.rows, useful, kMaxClusterSize});
  while (size > 1 && fitting[size] < problem.rows) --size;
  const bool long_rows = useful > kMaxClusterSize && problem.logits.dtype == DType::kFloat32;
  if (size <= 1 && long_rows && problem.rows <= 4 * fitting[2] && reads_rows_again(problem)) {
    return {.size = 2, .shared_bytes = kPairedBytes};
  }
  if (size == 0) return {};
  return {.size = size, .shared_bytes = arch.has_clusters ? info.shared_bytes_per_cta : kPortableBytes};
}

// The room for candidates where there is no tile cache to take it from. Two CTAs must still fit on an SM.
int32_t candidate_bytes(const SampleProblem& problem, int device, int storage_bytes) {
  const int32_t most_k = problem.vocabulary / kLogitsPerCandidate;
  const int32_t k = problem.top_k.values != nullptr ? most_k : problem.top_k.value;
  if (k <= kMaxDirectTopK || k > most_k) return 0;
  constexpr int kReservedBytes = 1 << 10;  // By the system, for each CTA.
  const int half_sm = (device_info(device).shared_bytes_per_cta - kReservedBytes) / 2;
  return std::clamp(std::min(half_sm, kCandidateCtaBytes) - storage_bytes, 0, k * kCandidateBytesPerK);
}

}  // namespace

AdjustedLayout lay_out_adjusted(const SampleProblem& problem) {
  const AdjustmentsView& adjustments = problem.adjustments;
  const int32_t tiles = row_tiles(problem);
  const int32_t path = adjustments.history.data != nullptr ? problem.drafts.rows : 0;
  const int32_t entries = adjustments.bias_columns + adjustments.history_columns + path;
  const int32_t most = std::min(entries, tiles * kTileSize);
  const int left = kCandidateCtaBytes - kAdjustedStorageBytes - ((tiles + 1) * kAdjustedTileBytes);
  const int32_t shared_edits = std::min({most, kMaxSharedEdits, left / kEditBytes});
  // Each CTA may skip two edits, for alignment.
  const int64_t row_bytes = most > shared_edits ? round_up(int64_t{most + (2 * kMaxClusterSize)} * kEditBytes, 16) : 0;
  const size_t drawn_bytes = round_up(problem.drafts.rows * sizeof(int32_t), 16);
  const int64_t fitting = row_bytes > 0 ? static_cast<int64_t>(kWorkspaceLimit - drawn_bytes) / row_bytes : INT32_MAX;
  return {.room = {most, shared_edits, row_bytes},
          .drawn_bytes = drawn_bytes,
          .rows_per_launch = static_cast<int32_t>(std::min<int64_t>(problem.rows, fitting))};
}

Status supports(const SampleProblem& problem) {
  if (problem.is_plain() || problem.vocabulary <= kMaxAdjustedVocabulary) return {};
  return {StatusCode::kUnsupported, "the vocabulary is " + std::to_string(problem.vocabulary) +
                                        ", but with a bias, penalties, allowed, logprobs or drafts the limit is " +
                                        std::to_string(kMaxAdjustedVocabulary)};
}

size_t workspace_size(const SampleProblem& problem, int /*device*/) {
  if (problem.is_plain()) return 0;
  const AdjustedLayout layout = lay_out_adjusted(problem);
  return layout.drawn_bytes + (layout.rows_per_launch * layout.room.row_bytes);
}

Plan plan_sample(const SampleProblem& problem, const Arch& arch, int device, const KernelResources& kernel) {
  const ClusterShape cluster = choose_cluster(problem, arch, device, kernel.clusters);
  const int32_t tiles = row_tiles(problem);
  int32_t shift = 0;
  while (ceil_div(tiles, 1 << shift) > kMaxSegments) ++shift;
  const int32_t segments_per_cta = ceil_div(ceil_div(tiles, 1 << shift), cluster.size);
  const int tile_bytes = kTileSize * size_of(problem.logits.dtype);
  const int storage_bytes = round_up(kernel.storage_bytes + (segments_per_cta << shift) * kernel.bytes_per_tile, 16);
  const int32_t room = std::max(cluster.shared_bytes - storage_bytes, 0) / tile_bytes;
  const int32_t cached_tiles = std::min(segments_per_cta << shift, room);
  const int32_t spare_bytes =
      cached_tiles > 0 ? cached_tiles * tile_bytes : candidate_bytes(problem, device, storage_bytes);
  return {.grid = {.blocks = dim3(problem.rows * cluster.size),
                   .threads = kThreads,
                   .shared_bytes = storage_bytes + spare_bytes,
                   .cluster_size = cluster.size},
          .partition = {shift, segments_per_cta, cached_tiles, spare_bytes}};
}

}  // namespace sparsemla::gpu::sampling
