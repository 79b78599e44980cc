// Checked arguments of sample and verify. Rows are aligned only to their element size.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/problems/adjustments.h"
#include "backends/problems/drafts.h"
#include "backends/problems/row_parameter.h"
#include "core/philox.h"
#include "core/views.h"
#include "sparsemla/sample.h"

namespace sparsemla {

// A logit weighs 2^((logit * gain - best * gain) * rate). The gain is a power of two that keeps the difference and the
// rate within f32 at the temperatures near its ends.
struct Tempering {
  float gain = 1.0F;
  float rate = 0.0F;

  SPARSEMLA_PORTABLE static Tempering of(float temperature) {
    const float gain = temperature < 0x1p-100F ? 0x1p64F : temperature > 0x1p100F ? 0.25F : 1.0F;
    return {gain, 1.442695041F / (temperature * gain)};
  }

  // Beside a larger best logit the gain could overflow, and such a temperature leaves the others no weight anyway.
  SPARSEMLA_PORTABLE Tempering given_best(float best) const {
    const bool only_best = best == kInfinity || (gain > 1.0F && fabsf(best) >= 0x1p-60F);
    return only_best ? Tempering{1.0F, kInfinity} : *this;
  }
};

// Rejection sampling has random numbers of its own, so that a drafter may use the request's seed.
inline constexpr uint32_t kResidualStream = 1;
inline constexpr uint32_t kFirstChildStream = 2;

// The filters and the draw. In `verify` the parameters belong to requests, and the results are in `drafts`.
struct DrawProblem {
  FlatRows logits;
  int32_t rows = 0;
  int32_t vocabulary = 0;
  RowParameter<int32_t> top_k;
  RowParameter<float> temperature;
  RowParameter<float> top_p;
  RowParameter<float> min_p;
  SampleRule rule = SampleRule::kMinPFirst;
  RowParameter<uint64_t> seed;
  RowParameter<uint64_t> offset;
  int32_t* out_tokens = nullptr;
  uint8_t* out_valid = nullptr;

  // Such a row has no distribution to draw from.
  SPARSEMLA_PORTABLE bool has_nan_parameter(int32_t row) const {
    return std::isnan(temperature.at(row)) || std::isnan(top_p.at(row)) || std::isnan(min_p.at(row));
  }

  // The row's u, times 2^31.
  SPARSEMLA_PORTABLE uint32_t draw(int32_t row, int32_t depth = 0, uint32_t stream = 0) const {
    return uniform_31_bits(seed.at(row), offset.at(row) + depth, seed.per_row ? 0 : row, stream);
  }
};

struct LogprobsView {
  int32_t top = 0;
  bool filtered = false;
  float* chosen = nullptr;
  int32_t* rank = nullptr;
  FlatRows top_values;
  FlatRows top_tokens;

  SPARSEMLA_PORTABLE bool given() const { return chosen != nullptr; }
  SPARSEMLA_PORTABLE float* top_values_of(int32_t row) const { return top_values.row_of<float>(row); }
  SPARSEMLA_PORTABLE int32_t* top_tokens_of(int32_t row) const { return top_tokens.row_of<int32_t>(row); }

  SPARSEMLA_PORTABLE void write_top(int32_t row, int32_t at, float logprob, int32_t token) const {
    top_values_of(row)[at] = logprob;
    top_tokens_of(row)[at] = logprob != -kInfinity ? token : kNoToken;
  }
};

struct SampleProblem : DrawProblem {
  AdjustmentsView adjustments;
  LogprobsView logprobs;
  DraftsView drafts;  // With these there may be requests, but no rows.

  SPARSEMLA_PORTABLE bool is_plain() const { return !adjustments.any() && !logprobs.given() && !drafts.given(); }
  SPARSEMLA_PORTABLE bool is_token(int32_t token) const { return token >= 0 && token < vocabulary; }

  SPARSEMLA_PORTABLE bool can_draw(const RowPlace& place) const {
    return place.request >= 0 && !has_nan_parameter(place.request) && adjustments.penalties_of(place.request).valid();
  }

  // Whether it matters where the filters cut, beyond the token that is drawn.
  SPARSEMLA_PORTABLE bool needs_distribution() const { return logprobs.filtered || drafts.probs.data != nullptr; }

  // Writes a row's token, or kNoToken and logprobs to match. `verify` collects them in `drawn`.
  SPARSEMLA_PORTABLE void write_token(int32_t row, int32_t token, int32_t* drawn) const {
    if (drafts.given()) {
      drawn[row] = token;
    } else {
      out_tokens[row] = max_of(token, 0);
      out_valid[row] = token != kNoToken ? 1 : 0;
    }
    if (token != kNoToken || !logprobs.given()) return;
    logprobs.chosen[row] = -kInfinity;
    logprobs.rank[row] = 0;
    SPARSEMLA_KEEP_LOOP
    for (int32_t at = 0; at < logprobs.top; ++at) logprobs.write_top(row, at, -kInfinity, kNoToken);
  }
};

}  // namespace sparsemla
