// The online softmax of one item, in base 2, for the lines of one adding warp.
//
// A weight is 2^(logit + key's exponent - reference): the key's scale rides in its weight, so that f16 spends its
// range on the keys that matter to the output. A line's reference moves only when a weight would overflow, which
// spares nearly every tile the maximum across lanes and the rescaling of the sums.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/carry.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Softmax {
  using Row = typename Config::Row;
  static constexpr int kSets = ceil_div(Config::kLineSets, Config::kAdderWarps);
  static constexpr int kKeyPairs = Config::kSquadWarps;

  static_assert(kSets <= kCarriedMasses);

  // Keys with exponents of their own have masses that already shrink as their values grow.
  static constexpr int kMassShift = Row::kGroupScales ? 0 : kWeightShift;
  static constexpr int kPlainShift = Row::kPlainType == DType::kBFloat16 ? kMassShift : 0;

  using KeyPairs = float2[kKeyPairs];
  using ItemCarry = Carry<Config::kTileKeys>;

 public:
  // What puts the value sums in the units of the mass that `finish` returns.
  __device__ __forceinline__ static float sum_unit() { return power_of_two(kPlainShift - kMassShift); }

  __device__ __forceinline__ Softmax(Storage<Config>& shared, const Seat& seat) : shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void start() {
#pragma unroll
    for (Line& line : lines_) line = {};
    if (owns_line()) shared_.peaks[own_line()] = -kInfinity;
  }

  // One lane looks after each line's result.
  __device__ __forceinline__ bool owns_line() const { return has_lines() && seat_.row() < kSets; }
  __device__ __forceinline__ int own_line() const { return first_line(seat_.row()) + seat_.column(); }

  // Takes the logits that were handed over, and stores their weights. A barrier among the adders must follow. If any
  // warp returns true, the sums so far must then be multiplied by the shared `rescalings`.
  __device__ __forceinline__ bool weigh(const Params& params, uint32_t handover_parity, const ItemCarry& carry) {
    Handover<Config>& handover = shared_.handover;
    if (!has_lines()) {
      handover.taken.arrive();
      return false;
    }
    if (__builtin_expect(params.problem.max_logits.data != nullptr, 0)) track_peaks();
    KeyPairs values[kSets];
    uint32_t inverses[kKeyPairs];
#pragma unroll
    for (int pair = 0; pair < kKeyPairs; ++pair) {
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        values[set][pair] = handover.logits[first_set() + set * Config::kAdderWarps][pair][seat_.lane];
      inverses[pair] = inverse_scales(seat_, pair);
    }
    handover.taken.arrive();

    float rescalings[kSets];
    const bool moved = move_references(params, carry, values, rescalings);
    const Weights weights = exponentiate(values, inverses);

    // A warp takes its logits only after adding the tile before, so this also frees the weights.
    handover.taken.wait(handover_parity);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
#pragma unroll
      for (int type = 0; type < Config::kWeightTypes; ++type)
        Config::Arch::store_line_set(shared_.weights[type], first_line(set), seat_.lane, weights.pairs[type][set]);
      if (seat_.row() == 0) shared_.rescalings[first_line(set) + seat_.column()] = rescalings[set];
    }
    Config::Arch::publish_operands();
    // No mass is negative. Asking makes ptxas sum them here, and not hold the weights during the products.
    return moved | (lines_[0].mass + lines_[kSets - 1].mass < 0.0F);
  }

  __device__ __forceinline__ void add_carry(const Params& params) {
    if (has_lines()) ItemCarry::template add_to<kSets>(params, 0, masses());
  }

  // Returns the totals of `own_line`, where there is one.
  __device__ __forceinline__ SoftmaxTotals finish() const {
    SoftmaxTotals own;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const SoftmaxTotals totals{lines_[set].reference + kMassShift,
                                 line_sum(lines_[set].mass) * power_of_two(-kMassShift)};
      if (set == 0 || seat_.row() == set) own = totals;
    }
    if (owns_line()) own.peak = shared_.peaks[own_line()];
    return own;
  }

 private:
  struct Line {
    float reference = kNoReference;
    float mass = 0.0F;  // Of this lane's keys.
  };

  struct Weights {
    uint32_t pairs[Config::kWeightTypes][kSets][kKeyPairs];
  };

  __device__ __forceinline__ auto masses() {
    return [this](int set) -> float& { return lines_[set].mass; };
  }

  __device__ __forceinline__ int first_set() const { return seat_.squad * Config::kSquadWarps + seat_.warp; }
  __device__ __forceinline__ bool has_lines() const {
    return Config::kLineSets >= Config::kAdderWarps || first_set() < Config::kLineSets;
  }

  __device__ __forceinline__ int first_line(int own_set) const {
    return first_set() / 2 * 8 + first_set() % 2 + own_set * 4 * Config::kAdderWarps;
  }

  __device__ __forceinline__ uint32_t inverse_scales(const Seat& seat, int pair) const {
    constexpr uint32_t kOnes = 0x3F803F80;
    return Row::kGroupScales ? shared_.handover.inverse_scales[seat.row()][pair] : kOnes;
  }

  __device__ __forceinline__ bool move_references(const Params& params, const ItemCarry& carry,
                                                  const KeyPairs (&logits)[kSets], float (&rescalings)[kSets]) {
    float largest[kSets];
    bool overflows = carry.is_due();
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      largest[set] = fmaxf(logits[set][0].x, logits[set][0].y);
#pragma unroll
      for (int pair = 1; pair < kKeyPairs; ++pair)
        largest[set] = fmaxf(largest[set], fmaxf(logits[set][pair].x, logits[set][pair].y));
      overflows |= largest[set] - lines_[set].reference > kLargestWeightLog;
      rescalings[set] = 1.0F;
    }
    if (__builtin_expect(__any_sync(kAllLanes, overflows) == 0, 1)) return false;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      Line& line = lines_[set];
      const float reference = fmaxf(line.reference, fresh_reference(line_max(largest[set]), -line_max(-largest[set])));
      rescalings[set] = ptx::exp2_approx(line.reference - reference);
      line.reference = reference;
    }
    carry.template precede_rescale<kSets>(params, 0, masses(),
                                          [&](int set) { return set == 0 ? rescalings[0] : rescalings[kSets - 1]; });
#pragma unroll
    for (int set = 0; set < kSets; ++set) lines_[set].mass *= rescalings[set];
    return true;
  }

  __device__ __forceinline__ void track_peaks() const {
    const auto log_of = [](float power) { return static_cast<float>((__float_as_int(power) >> 23) - 127); };
    const Seat seat = with_pinned_lane(seat_);
#pragma unroll 1
    for (int set = 0; set < kSets; ++set) {
      float peak = -kInfinity;
#pragma unroll 1
      for (int pair = 0; pair < kKeyPairs; ++pair) {
        const float2 logits = shared_.handover.logits[first_set() + set * Config::kAdderWarps][pair][seat.lane];
        const float2 inverses = ptx::unpack_pair<DType::kBFloat16>(inverse_scales(seat, pair));
        peak = fmaxf(peak, fmaxf(logits.x + log_of(inverses.x), logits.y + log_of(inverses.y)));
      }
      peak = line_max(peak);
      float& kept = shared_.peaks[first_line(set) + seat.column()];
      if (seat.row() == set) kept = fmaxf(kept, peak);
    }
  }

  __device__ __forceinline__ Weights exponentiate(const KeyPairs (&logits)[kSets],
                                                  const uint32_t (&inverses)[kKeyPairs]) {
    Weights weights;
    float masses[kSets] = {};  // Summed apart, so that a long row's growing mass is rounded once a tile.
#pragma unroll
    for (int pair = 0; pair < kKeyPairs; ++pair) {
      const float2 inverse = ptx::unpack_pair<DType::kBFloat16>(inverses[pair]);
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const float upper = ptx::exp2_approx(logits[set][pair].x - lines_[set].reference);
        const float lower = ptx::exp2_approx(logits[set][pair].y - lines_[set].reference);
        masses[set] = fmaf(lower, inverse.y, fmaf(upper, inverse.x, masses[set]));
        if constexpr (Config::kQuantizedValues)
          weights.pairs[0][set][pair] = ptx::pack_pair<DType::kFloat16>(upper, lower);
        if constexpr (Config::kPlainValues) {
          weights.pairs[Config::kWeightTypes - 1][set][pair] = ptx::pack_pair<Row::kPlainType>(
              upper * (inverse.x * power_of_two(-kPlainShift)), lower * (inverse.y * power_of_two(-kPlainShift)));
        }
      }
    }
#pragma unroll
    for (int set = 0; set < kSets; ++set) lines_[set].mass += masses[set];
    return weights;
  }

  // Over the 8 lanes that hold the same line.
  __device__ __forceinline__ static float line_max(float value) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  __device__ __forceinline__ static float line_sum(float value) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  Storage<Config>& shared_;
  const Seat& seat_;
  Line lines_[kSets];
};

}  // namespace sparsemla::gpu::attention
