// Finds prefixes of a row's logits in descending order, without sorting them.
#pragma once

#include <algorithm>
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
  // The logits that a search still considers are copied to scratch memory once they fit in this window. It grows with
  // the row, or else the passes over a whole row would.
  static int32_t window_for(int32_t count) { return std::max(32768, count / 4); }
  static int32_t scratch_floats(int32_t count) { return std::min(window_for(count) + kKeyBlock, count) + kFilterSlack; }

  Ranking(const Logits& logits, Weighting weighting, float* scratch)
      : logits_(logits), weighting_(weighting), scratch_(scratch), window_(window_for(logits.count)) {}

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
  int32_t window_;
};

}  // namespace sparsemla::cpu
