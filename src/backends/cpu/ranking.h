// Finds prefixes of a row's logits in descending order, without sorting them.
#pragma once

#include <cstdint>

#include "backends/cpu/key_row.h"
#include "backends/cpu/simd/bands.h"
#include "backends/cpu/simd/filter.h"

namespace sparsemla::cpu {

struct Logits {
  KeyRow<float> row;
  int32_t count = 0;

  Survey survey(float low, float high, Weighting weighting) const;
};

// The best candidates of a row: all in `whole`, then the first `ties` of those that equal `last`.
struct Prefix {
  Band whole;
  float last = 0.0F;
  int32_t ties = 0;

  float worst() const { return ties > 0 ? last : whole.low; }
};

enum class Measure { kCount, kMass };

class Ranking {
 public:
  // The logits that a search still considers are copied to scratch memory once they fit in it.
  static constexpr int32_t kWindow = 32768;
  static constexpr int32_t kScratchFloats = kWindow + kKeyBlock + kFilterSlack;

  Ranking(const Logits& logits, Weighting weighting, float* scratch)
      : logits_(logits), weighting_(weighting), scratch_(scratch) {}

  // The candidates from `low` up, with their mass.
  Prefix down_to(float low) const { return {logits_.survey(low, kInfinity, weighting_).band}; }

  double mass(const Prefix& prefix) const;

  // The shortest non-empty start of `prefix` that measures `target`, or all of it. It ends in a tie.
  Prefix shortest(const Prefix& prefix, Measure measure, double target) const;

  // The column of the last candidate of a prefix that ends in a tie.
  int32_t last_column(const Prefix& prefix) const;

 private:
  double weight(float logit) const;
  Logits copy_between(const Logits& from, float low, float high) const;
  void try_likely_logits(double target, Band& open, Logits& source) const;
  Prefix end_in_ties(Prefix prefix, Measure measure, double target) const;

  Logits logits_;
  Weighting weighting_;
  float* scratch_;
};

}  // namespace sparsemla::cpu
