// The sampler's passes over logits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"

namespace sparsemla::cpu {

// A logit weighs 2^((logit * gain - top * gain) * rate), and exactly 1 if it equals `top`, even an infinite one.
struct Weighting {
  float top = 0.0F;
  float gain = 1.0F;
  float rate = 0.0F;
};

// The logits from `low` to `high`, both included.
struct Band {
  float low = kInfinity;
  float high = -kInfinity;
  int32_t count = 0;
  double mass = 0.0;

  void add(const Band& other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
    count += other.count;
    mass += other.mass;
  }
};

struct Survey {
  Band band;                 // Drawn in to the logits that it holds.
  float below = -kInfinity;  // The largest logit under the band.

  void add(const Survey& other) {
    band.add(other.band);
    below = std::max(below, other.below);
  }
};

// What lies in [low, high].
Survey survey_logits(const float* logits, int count, float low, float high, Weighting weighting);

// Copies out the logits in [low, high] and returns how many. `kept` needs kFilterSlack, and may trail `logits` in
// the same array.
int keep_logits(const float* logits, int count, float low, float high, float* kept);

}  // namespace sparsemla::cpu
