// Index scores on any GPU from sm_80 up. docs/kernels/index_scores.md explains the design.
#include "backends/cuda/index_scores/sm80/index_scores.h"

#include "backends/cuda/index_scores/copy_keys.cuh"
#include "backends/cuda/index_scores/sm80/warp_keys.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::sm80 {
namespace scores {
namespace {

// Heads and channels that are not there become zeros.
__device__ __forceinline__ void load_queries(const Params& params, const gpu::ScoreItem& item, Queries& queries) {
  const ScoringView& scoring = params.job.scoring;
  const int lane = gpu::lane_index();
  const float poison = scoring.overruns(item.request) ? kNaN : 1.0F;
#pragma unroll 1
  for (int octet = gpu::warp_index(); octet < item.rows.size() * params.row_octets.value(); octet += kWarps) {
    const int32_t row = item.rows.begin + params.row_octets.quotient(octet);
    const int head = params.row_octets.remainder(octet) * kOctetHeads + lane / kQuadLanes;
    const int first_piece = lane % kQuadLanes * kLanePieces;
    const bool wanted = head < scoring.heads && first_piece * gpu::kPieceBytes < scoring.cache.layout.width();
    const auto* pieces = reinterpret_cast<const uint4*>(scoring.q.row(row, head)) + first_piece;
    const uint4 loaded[kLanePieces] = {wanted ? pieces[0] : uint4{}, wanted ? pieces[1] : uint4{}};
    const float weight = head < scoring.heads ? scoring.weights.row(row)[head] * poison : 0.0F;
#pragma unroll
    for (int piece = 0; piece < kLanePieces; ++piece) {
      const auto [pairs] = widen(loaded[piece]);
      queries.fragments[octet][2 * piece][lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      queries.fragments[octet][2 * piece + 1][lane] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
    if (lane % kQuadLanes == 0) queries.weights[octet * kOctetHeads + lane / kQuadLanes] = weight;
  }
  if (const int token = static_cast<int>(threadIdx.x); token < item.rows.size()) {
    queries.candidates[token] = gpu::ScoreSchedule::candidates(scoring, item.request, item.rows.begin + token);
  }
}

// Each lane has a column of its own, laid out as WarpKeys::own_key says.
__device__ __forceinline__ void write_score(const gpu::ScoreJob& job, int32_t row, uint32_t column, float score) {
  row -= job.target.rows.begin;
  if (column < job.columns) job.target.scores.row(row)[column] = score;
  if (job.target.maxima.data == nullptr) return;
  const float largest = gpu::largest_of_lanes<kQuadLanes, gpu::kWarpSize>(gpu::largest_of_lanes<1, 2>(score));
  if (column % gpu::kScoreBlock == 0 && column < job.columns) {
    job.target.maxima.row(row)[column / gpu::kScoreBlock] = largest;
  }
}

// The warps take runs of 32 keys by turns and never wait for each other between them. A run's pages are looked up two
// turns ahead and its keys are copied one turn ahead.
__device__ __forceinline__ void score_item(const Params& params, const gpu::ScoreItem& item, Storage& shared) {
  constexpr uint32_t kTurnKeys = kWarps * kWarpKeys;
  const CacheView& cache = params.job.scoring.cache;
  KeyBuffer& buffer = shared.keys[gpu::warp_index()];
  const uint32_t end = static_cast<uint32_t>(item.tiles.end) * gpu::kScoreTile;
  const auto look_up = [&](uint32_t run) {
    return run < end ? cache.logical_entry(item.request.index, static_cast<int32_t>(run) + gpu::lane_index()) : Entry{};
  };
  const auto start_copy = [&](Entry entry) {
    const uint32_t present =
        gpu::copy_keys(cache, entry, gpu::shared_address(buffer.rows), gpu::shared_address(buffer.scales));
    ptx::cp_async_commit();
    return (present >> WarpKeys::own_key() & 1) != 0;
  };

  uint32_t run = item.tiles.begin * gpu::kScoreTile + gpu::warp_index() * kWarpKeys;
  bool next_present = run < end && start_copy(look_up(run));
  Entry later = look_up(run + kTurnKeys);
  __syncthreads();
  load_queries(params, item, shared.queries);
  __syncthreads();
#pragma unroll 1
  for (; run < end; run += kTurnKeys) {
    ptx::cp_async_wait<0>();
    __syncwarp();
    const WarpKeys keys(buffer);
    const float scale = buffer.scales[WarpKeys::own_key()];
    const bool present = next_present;
    __syncwarp();
    if (run + kTurnKeys < end) next_present = start_copy(later);
    later = look_up(run + 2 * kTurnKeys);
    const uint32_t column = run + WarpKeys::own_key();
#pragma unroll 1
    for (int token = 0; token < item.rows.size(); ++token) {
      const int octets = params.row_octets.value();
      const float score = keys.sum_heads(shared.queries, {token * octets, (token + 1) * octets}) * scale;
      const bool wanted = present && shared.queries.candidates[token].contains(static_cast<int32_t>(column));
      write_score(params.job, item.rows.begin + token, column, wanted ? score : -kInfinity);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1) score_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_storage<Storage>();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  gpu::find_share(params.job.scoring, params.schedule, shared.plan);
  params.schedule.for_each_item(params.job.scoring, shared.plan.share, [&](const gpu::ScoreItem& item) {
    score_item(params, item, shared);
    return true;
  });
  if (params.job.fills_rest) gpu::fill_rest(params.job, gpu::warp_index(), kWarps);
}

Status run(const gpu::ScoreJob& job, const Launch& launch) {
  constexpr int kLoadCost = 8;  // Loading a tile takes about as long as multiplying it by this many octets.
  const int octets = ceil_div(job.scoring.heads, kOctetHeads);
  const Params params{job, {job.target.rows, kMaxOctets / octets, {.row = octets, .load = kLoadCost}}, Divisor(octets)};
  const gpu::Grid grid{dim3(gpu::device_info(launch.device).sm_count), kThreads, sizeof(Storage)};
  SPARSEMLA_TRY(gpu::launch_kernel<score_kernel>(launch, grid, params));
  return gpu::hide_other_branches(job, launch);
}

}  // namespace
}  // namespace scores

Status index_scores(const IndexScoresProblem& problem, const Launch& launch) {
  return scores::run(gpu::ScoreJob::whole_matrix(problem), launch);
}

Status score_rows(const ScoringView& scoring, const gpu::ScoreTarget& target, const Launch& launch) {
  return scores::run(gpu::ScoreJob::candidates_only(scoring, target), launch);
}

}  // namespace sparsemla::gpu::sm80
