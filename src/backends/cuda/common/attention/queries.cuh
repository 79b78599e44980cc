// Puts an item's queries in shared memory, in the types and the channel order of the keys they will meet.
#pragma once

#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/pairs.cuh"

namespace sparsemla::gpu::attention {

// By both squads. Staging's trips to memory are short if they end in L2.
template <class Config>
__device__ __forceinline__ void prefetch_queries(const Params& params, const WorkItem& item, const Seat& seat) {
  const int lines = min(item.tokens * params.problem.heads - seat.first_line, Config::kLines);
  const int chunk = seat.lane % 8;
#pragma unroll 1
  for (int line = warp_among_squads<Config>(seat) * 4 + seat.lane / 8; line < lines;
       line += Config::kBothSquadsWarps * 4) {
    const int32_t row = item.first_row + params.heads.quotient(seat.first_line + line);
    const int32_t head = params.heads.remainder(seat.first_line + line);
    prefetch_to_l2(params.problem.q_latent.row(row, head) + chunk * kChunkChannels);
    if (Config::Row::kChunks > Config::kValueChunks && chunk == 0) prefetch_to_l2(params.problem.q_rope.row(row, head));
  }
}

// Each of kWarps warps stages one line at a time: a lane has 16 latent channels and 2 rotary ones.
template <class Config, class Shared = Storage<Config>, int kWarps = Config::kBothSquadsWarps>
class QueryStager {
  using Row = typename Config::Row;
  static constexpr bool kHasRope = Row::kChunks > Config::kValueChunks;
  static constexpr int kPairs = kHasRope ? 9 : 8;
  static constexpr int kWarpLines = Config::kLines / kWarps;
  static constexpr int kLinesAtOnce = min_of(kWarpLines, 4);

  struct Share {
    uint32_t pairs[kPairs] = {};
  };

 public:
  struct Lines {
    Share shares[kLinesAtOnce];
  };

  __device__ __forceinline__ QueryStager(const Params& params, Shared& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat) {}

  // The first of this warp's lines, which may be on their way while the last item's result is stored.
  __device__ __forceinline__ Lines load_first(const WorkItem& item) const { return load_lines(item, first_line()); }

  // Once nobody reads the last item's queries. A barrier must follow.
  __device__ __forceinline__ void stage(const WorkItem& item, Lines lines) const {
#pragma unroll 1
    for (int done = 0; done < kWarpLines; done += kLinesAtOnce) {
      const int first = first_line() + done;
      Lines next;
      if (done + kLinesAtOnce < kWarpLines) next = load_lines(item, first + kLinesAtOnce);
      if (params_.problem.dtype == DType::kBFloat16) {
#pragma unroll
        for (int i = 0; i < kLinesAtOnce; ++i) store<DType::kBFloat16>(lines.shares[i], first + i);
      } else {
#pragma unroll
        for (int i = 0; i < kLinesAtOnce; ++i) store<DType::kFloat16>(lines.shares[i], first + i);
      }
      lines = next;
    }
    Config::Arch::publish_operands();
  }

 private:
  __device__ __forceinline__ int first_line() const { return warp_among_squads<Config>(seat_) % kWarps * kWarpLines; }

  __device__ __forceinline__ Lines load_lines(const WorkItem& item, int first) const {
    Lines lines;
#pragma unroll
    for (int i = 0; i < kLinesAtOnce; ++i) lines.shares[i] = load(item, first + i);
    return lines;
  }

  // Lines past the group's last head are zeros.
  __device__ __forceinline__ Share load(const WorkItem& item, int line) const {
    const AttentionProblem& problem = params_.problem;
    const int32_t member = params_.heads.quotient(seat_.first_line + line);
    const int32_t head = params_.heads.remainder(seat_.first_line + line);
    Share share;
    if (member < item.tokens) {
      const auto* latent = reinterpret_cast<const uint4*>(problem.q_latent.row(item.first_row + member, head));
      const uint4 words[2] = {latent[2 * seat_.lane], latent[2 * seat_.lane + 1]};
      memcpy(share.pairs, words, sizeof(words));
      if constexpr (kHasRope) {
        share.pairs[8] =
            reinterpret_cast<const uint32_t*>(problem.q_rope.row(item.first_row + member, head))[seat_.lane];
      }
    }
    return share;
  }

  // The power of two that brings the line's largest magnitude to [16, 32), where f16 holds the rest exactly.
  template <DType kType>
  __device__ __forceinline__ static int rescaling_exponent(const Share& share) {
    uint32_t largest = 0;
#pragma unroll
    for (uint32_t pair : share.pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    largest = __reduce_max_sync(kAllLanes, max(largest & 0xFFFF, largest >> 16));
    const int exponent = static_cast<int>(__float_as_uint(unpack_pair<kType>(largest).x) >> 23) - 127;
    return min(4 - exponent, 100);
  }

  template <DType kType>
  __device__ __forceinline__ void store(const Share& share, int line) const {
    const int exponent = rescaling_exponent<kType>(share);
    if (seat_.lane == 0) {
      shared_.logit_factors[line] = params_.problem.scale * kLog2E * power_of_two(-exponent);
    }
    float2 values[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = unpack_pair<kType>(share.pairs[i]);
      values[i] = {pair.x * power_of_two(exponent), pair.y * power_of_two(exponent)};
    }
    const bool split = kType == DType::kFloat16 && Row::kPlainType == DType::kBFloat16 && params_.split_queries;
    store_latent(values, line, split);
    if constexpr (kHasRope) store_rope(values[8], line, split);
  }

  __device__ __forceinline__ static uint32_t first_term(float2 pair) {
    return pack_pair<Row::kPlainType>(pair.x, pair.y);
  }
  __device__ __forceinline__ static uint32_t halves(float2 pair) { return pack_pair<DType::kFloat16>(pair.x, pair.y); }

  __device__ __forceinline__ static uint32_t second_term(float2 pair) {
    const float2 first = unpack_pair<Row::kPlainType>(first_term(pair));
    return first_term({pair.x - first.x, pair.y - first.y});
  }

  // A thread widens four consecutive e4m3 channels into two pairs that lie 8 apart in the product, so the even pairs of
  // every 16 channels come first here.
  __device__ __forceinline__ void store_latent(const float2* pairs, int line, bool split) const {
    const int chunk = seat_.lane / 4;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int piece = seat_.lane % 4 * 2 + side;
      if (!Config::kPlainValues || chunk < Row::kQuantizedChunks) {
        const float2* from = pairs + side;
        shared_.queries[chunk].piece(line, piece) = {halves(from[0]), halves(from[2]), halves(from[4]),
                                                     halves(from[6])};
        continue;
      }
      const float2* from = pairs + 4 * side;
      shared_.queries[chunk].piece(line, piece) = {first_term(from[0]), first_term(from[1]), first_term(from[2]),
                                                   first_term(from[3])};
      if (split) {
        shared_.second_terms()[chunk - Row::kQuantizedChunks].piece(line, piece) = {
            second_term(from[0]), second_term(from[1]), second_term(from[2]), second_term(from[3])};
      }
    }
  }

  __device__ __forceinline__ void store_rope(float2 pair, int line, bool split) const {
    constexpr int kChunk = Config::kValueChunks;
    const int lane = seat_.lane;
    if constexpr (Row::kPlainChunks == 0) {
      (&shared_.queries[kChunk].piece(line, lane / 8 * 2 + lane % 2).x)[lane % 8 / 2] = halves(pair);
    } else {
      (&shared_.queries[kChunk].piece(line, lane / 4).x)[lane % 4] = first_term(pair);
      if (split) (&shared_.second_terms()[Row::kPlainChunks - 1].piece(line, lane / 4).x)[lane % 4] = second_term(pair);
    }
  }

  const Params& params_;
  Shared& shared_;
  const Seat seat_;
};

}  // namespace sparsemla::gpu::attention
