// Brings queries, keys and values into shared memory.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/key_heads/work_item.cuh"
#include "backends/cuda/attention/softmax_state.cuh"
#include "backends/cuda/primitives/chunks.cuh"
#include "backends/cuda/ptx/cp_async.cuh"

namespace sparsemla::gpu::attention::key_heads {

// Eight lanes take a row, 128 bytes at a time.
inline constexpr int kRowLanes = 8;

// Two factors that turn a product of queries scaled by 2^shift into a logit, since one might not fit in f32. With a
// soft cap the logit is in base e, and otherwise in base 2.
__device__ __forceinline__ float2 logit_factors(const GroupedAttentionProblem& problem, int32_t key_head, int shift) {
  int scale_exponent = 0;
  int key_exponent = 0;
  const float mantissa = frexpf(problem.scale, &scale_exponent) * (problem.softcap > 0.0F ? 1.0F : kLog2E) *
                         frexpf(problem.grouped_keys.heads.key_scale.of(key_head), &key_exponent);
  const int exponent = clamp_to(scale_exponent + key_exponent - shift, -248, 252);
  return {mantissa * power_of_two(exponent / 2), power_of_two(exponent - exponent / 2)};
}

// Each Q row is scaled by a power of two. For f16 that fits it to the type's range, which also takes bf16 queries
// exactly. For bf16 it makes the row so small that no sum of products with finite keys overflows.
template <class Config>
__device__ __forceinline__ void load_queries(const Params& params, const WorkItem& item, Operands<Config>& operands) {
  constexpr int kTopExponent = Config::kMmaType == DType::kFloat16 ? 14 : -10;
  constexpr int kPieces = ceil_div(Config::kKeyWidth, 8 * kRowLanes);
  const GroupedAttentionProblem& problem = params.problem;
  const int lane = static_cast<int>(threadIdx.x) % kRowLanes;
#pragma unroll 1
  for (int number = static_cast<int>(threadIdx.x) / kRowLanes; number < Config::kQRows;
       number += kThreads / kRowLanes) {
    const QRow own = item.q_row(params, number);
    Chunk<8> pieces[kPieces] = {};
    float top = 0.0F;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int channel = (piece * kRowLanes + lane) * 8;
      if (!own.exists || channel >= Config::kKeyWidth) continue;
      const uint16_t* from = channel < Config::kValueWidth
                                 ? problem.q_latent.row(own.row, own.head) + channel
                                 : problem.q_rope.row(own.row, own.head) + (channel - Config::kValueWidth);
      const auto stored = StoredChunk<DType::kBFloat16, 8>::load<true>(from, 0);
      pieces[piece] = problem.dtype == DType::kBFloat16 ? stored.unpack()
                                                        : bits_as<StoredChunk<DType::kFloat16, 8>>(stored).unpack();
#pragma unroll
      for (const float value : pieces[piece].values) top = fmaxf(top, fabsf(value));
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));

    const int shift = kTopExponent - exponent_of(top);
    if (lane == 0) operands.logit_factors[number] = logit_factors(problem, item.key_head, shift);
    auto* words = reinterpret_cast<uint32_t*>(operands.queries.rows[number]);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int first_pair = (piece * kRowLanes + lane) * 4;
      if (2 * first_pair >= Config::kKeyWidth) continue;
#pragma unroll
      for (float& value : pieces[piece].values)
        value = value * power_of_two(shift / 2) * power_of_two(shift - shift / 2);
      const auto packed = StoredChunk<Config::kMmaType, 8>::pack(pieces[piece]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        // A lane upconverts four consecutive e4m3 channels into two pairs that lie 8 apart in the MMA.
        const int pair = first_pair + word;
        words[Config::kQuantized ? (pair & ~7) + word % 2 * 4 + pair % 8 / 2 : pair] = packed.words[word];
      }
    }
  }
}

// A key that the bias hides from all of the item's heads must not be loaded, for it may hold NaN.
__device__ __forceinline__ bool bias_shows(const masks::MaskView& mask, const WorkItem& item, int32_t index) {
  const masks::BiasPlace place = mask.bias_place(item.tile.token(item.tile.rows.begin), index);
#pragma unroll 1
  for (int32_t head = item.heads.begin; head < item.heads.end; ++head) {
    if (mask.bias(place, head) != -kInfinity) return true;
  }
  return false;
}

// For the tiles of `steps`. A lone token gets exactly the keys that it sees, and several get all that one of them
// might.
template <int kTileKeys>
__device__ __forceinline__ void look_up_keys(const GroupedAttentionProblem& problem, const WorkItem& item, Range steps,
                                             KeyLookups& lookups) {
  constexpr int kThreadKeys = kLookupKeys / kThreads;
  const HeadKeys keys = problem.keys_of(item.key_head);
  const int32_t row = item.tile.rows.begin;
  const auto number_of = [](int turn) { return turn * kThreads + static_cast<int>(threadIdx.x); };
  int32_t indices[kThreadKeys];
#pragma unroll
  for (int turn = 0; turn < kThreadKeys; ++turn) {
    const int32_t step = steps.begin + number_of(turn) / kTileKeys;
    const int32_t place = item.key_tiles.at(step) * kTileKeys + number_of(turn) % kTileKeys;
    const bool wanted = step < steps.end && (place < item.first_keys || item.other_keys.contains(place));
    indices[turn] = wanted ? keys.index_at(row, place) : -1;
  }
  Entry entries[kThreadKeys];
#pragma unroll
  for (int turn = 0; turn < kThreadKeys; ++turn) entries[turn] = keys.entry(item.tile.request, indices[turn]);
#pragma unroll
  for (int turn = 0; turn < kThreadKeys; ++turn) {
    lookups.indices[number_of(turn)] = entries[turn].valid() ? indices[turn] : -1;
    lookups.entries[number_of(turn)] = entries[turn];
  }
  if (item.tile.rows.size() > 1) return;

  const TokenKeys own(problem, item.key_head, item.tile.token(row));
#pragma unroll 1
  for (int turn = 0; turn < kThreadKeys; ++turn) {
    int32_t& index = lookups.indices[number_of(turn)];
    if (index < 0) continue;
    const bool listed = problem.keys.sparse || own.list().contains(index);
    if (!listed || !own.sees(problem, index) || (problem.mask.has_bias() && !bias_shows(problem.mask, item, index)))
      index = -1;
  }
}

// The rows of one key head's keys or values.
struct HeadRows {
  const std::byte* data;
  int64_t page_stride;
  int64_t row_stride;
};

// Starts the copies of one tile, with zeros for the keys that are not loaded. If the warps divide the keys, each copies
// its own.
template <class Config, int kBytes>
__device__ __forceinline__ void copy_tile(const Params& params, const HeadRows& from, const KeyLookups& lookups,
                                          int first_lookup, PaddedRows<Config::kTileKeys, kBytes>& to) {
  constexpr int kCopiers = kThreads / Config::kKeyWarps;
  constexpr int kPassKeys = kCopiers / kRowLanes;
  const int copier = static_cast<int>(threadIdx.x) % kCopiers;
  const int first_byte = copier % kRowLanes * 16;
#pragma unroll
  for (int pass = 0; pass < Config::kWarpKeys / kPassKeys; ++pass) {
    const int key = Config::first_key() + pass * kPassKeys + copier / kRowLanes;
    const bool wanted = lookups.indices[first_lookup + key] >= 0;
    const Entry entry = lookups.entries[first_lookup + key];
    const std::byte* source = from.data + (wanted ? entry.page * from.page_stride + entry.row * from.row_stride : 0);
    const SharedAddress target = shared_address(to.rows[key]);
    if (params.rows_aligned) {
#pragma unroll
      for (int run = 0; run < ceil_div(kBytes, 16 * kRowLanes); ++run) {
        const int byte = run * 16 * kRowLanes + first_byte;
        if (byte < kBytes) ptx::cp_async<16>(target + byte, source + byte, wanted);
      }
    } else {
#pragma unroll 1
      for (int byte = first_byte / 4; byte < kBytes; byte += 4 * kRowLanes)
        ptx::cp_async<4>(target + byte, source + byte, wanted);
    }
  }
}

}  // namespace sparsemla::gpu::attention::key_heads
