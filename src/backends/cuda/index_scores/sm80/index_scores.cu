// Index scores on any GPU from sm_80 up. docs/kernels/index_scores.md explains the design.
#include <cstdint>

#include "backends/cuda/index_scores/copy_keys.cuh"
#include "backends/cuda/index_scores/find_share.cuh"
#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/sm80/index_scores.h"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::sm80 {
namespace scores {
namespace {

// A dot product may take its channels in any order. Lane c of a quad takes bytes [32 c, 32 c + 32) of a key or a head,
// and K step s of the MMA takes word s of those, so a fragment is two plain 16-byte loads.
constexpr int kQuadLanes = 4;
constexpr int kSteps = gpu::kScoreRowBytes / 16;
constexpr int kLanePieces = gpu::kScorePieces / kQuadLanes;

// Moving an e4m3 value's bits into an fp16 divides it by 2^8. This undoes it for both operands.
constexpr float kProductScale = 65536.0F;

// Sixteen channels: bytes 0 and 2 of word i in pairs[2 i], bytes 1 and 3 in pairs[2 i + 1].
struct WidePiece {
  uint32_t pairs[8];
};

// If any channel is NaN then so is the first, which makes the dot product NaN as well.
__device__ __forceinline__ WidePiece widen(const uint4& piece) {
  constexpr uint32_t kSignAndMagnitude = 0xBF80BF80;
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
  WidePiece wide;
  uint32_t carries = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t even = ptx::prmt<0xA280>(words[i]);
    const uint32_t odd = ptx::prmt<0xB391>(words[i]);
    wide.pairs[2 * i] = (even << 7) & kSignAndMagnitude;
    wide.pairs[2 * i + 1] = (odd << 7) & kSignAndMagnitude;
    carries |= (words[i] & 0x7F7F7F7F) + 0x01010101;
  }
  if ((carries & 0x80808080) != 0) wide.pairs[0] = 0x7FFF;
  return wide;
}

constexpr int kWarps = 12;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kWarpKeys = gpu::kWarpSize;  // What a warp scores at a time.
constexpr int kOctetHeads = 8;             // The columns of one mma.sync.
constexpr int kMaxOctets = 24;

struct Params {
  gpu::ScoreJob job;
  gpu::ScoreSchedule schedule;
  Divisor row_octets;
};

// The whole block fills these at the start of each item.
struct Queries {
  uint4 fragments[kMaxOctets][kSteps / 2][gpu::kWarpSize];  // Two steps in each.
  alignas(8) float weights[kMaxOctets * kOctetHeads];
  Range candidates[kMaxOctets];
};

// A warp's own. It holds the next keys while the present ones are in registers.
struct KeyBuffer {
  alignas(128) uint8_t rows[kWarpKeys * gpu::kScoreRowBytes];
  float scales[kWarpKeys];
};

struct Storage {
  Queries queries;
  KeyBuffer keys[kWarps];
  gpu::BlockPlan<kThreads> plan;
};
static_assert(sizeof(Storage) <= 99 * 1024, "the most that a block gets on the smallest GPUs");

// A warp's 32 keys in registers, widened once for all the rows that score them. Lane l has parts of the keys
// l / 4 + 8 i, for i from 0 to 3.
class WarpKeys {
 public:
  // The key whose sum a lane gets.
  __device__ __forceinline__ static int own_key() {
    return gpu::lane_index() / kQuadLanes + gpu::lane_index() % kQuadLanes * 8;
  }

  __device__ __forceinline__ explicit WarpKeys(const KeyBuffer& buffer) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int piece = 0; piece < kLanePieces; ++piece) {
        const int offset = gpu::swizzled_offset(gpu::lane_index() / kQuadLanes + 8 * i,
                                                gpu::lane_index() % kQuadLanes * kLanePieces + piece);
        const WidePiece wide = widen(*reinterpret_cast<const uint4*>(buffer.rows + offset));
#pragma unroll
        for (int pair = 0; pair < 8; ++pair)
          fragments_[i / 2][4 * piece + pair / 2][pair % 2 * 2 + i % 2] = wide.pairs[pair];
      }
    }
  }

  // The weighted sum over the heads in `octets`, for own_key.
  __device__ __forceinline__ float sum_heads(const Queries& queries, Range octets) const {
    float sums[4] = {};
#pragma unroll 1
    for (int octet = octets.begin; octet < octets.end; ++octet) {
      float dots[4][2] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const uint4 heads = queries.fragments[octet][step / 2][gpu::lane_index()];
        multiply(dots, step, heads.x, heads.y);
        multiply(dots, step + 1, heads.z, heads.w);
      }
      const float2 weights =
          reinterpret_cast<const float2*>(queries.weights + octet * kOctetHeads)[gpu::lane_index() % kQuadLanes];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(weights.y, gpu::twice_relu(dots[i][1]), fmaf(weights.x, gpu::twice_relu(dots[i][0]), sums[i]));
      }
    }
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2) * (kProductScale / 2);
  }

 private:
  __device__ __forceinline__ void multiply(float (&dots)[4][2], int step, uint32_t even, uint32_t odd) const {
    ptx::mma_m16n8k16<DType::kFloat16>(&dots[0][0], fragments_[0][step], even, odd);
    ptx::mma_m16n8k16<DType::kFloat16>(&dots[2][0], fragments_[1][step], even, odd);
  }

  // Of two lanes `distance` apart, the lower gets the sum of their `first` and the upper that of their `second`.
  __device__ __forceinline__ static float trade(float first, float second, int distance) {
    const bool upper = (gpu::lane_index() & distance) != 0;
    return (upper ? second : first) + __shfl_xor_sync(gpu::kAllLanes, upper ? first : second, distance);
  }

  uint32_t fragments_[2][kSteps][4];
};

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
