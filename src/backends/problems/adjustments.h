// What changes a row's logits before the filters: a bias, penalties and a mask. Token ids are not checked here.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/problems/row_parameter.h"
#include "core/portable.h"
#include "core/views.h"

namespace sparsemla {

struct Penalties {
  float repetition = 1.0F;
  float frequency = 0.0F;
  float presence = 0.0F;

  SPARSEMLA_PORTABLE bool valid() const { return repetition > 0.0F && !std::isnan(frequency) && !std::isnan(presence); }
  SPARSEMLA_PORTABLE bool any() const { return repetition != 1.0F || frequency != 0.0F || presence != 0.0F; }
};

// How a token occurs in a history, in one word: the times that it was generated, and a bit for the prompt.
inline constexpr uint32_t kInPrompt = 1U << 31;

// Each step rounds to f32 once, on every back end. NaN and -inf stay out of the draw.
SPARSEMLA_PORTABLE float adjusted_logit(float logit, float bias, uint32_t occurrences, const Penalties& penalties) {
  if (!(logit > -kInfinity)) return -kInfinity;
  logit += bias;
  if (occurrences != 0) logit = logit > 0.0F ? logit / penalties.repetition : logit * penalties.repetition;
  const uint32_t count = occurrences & ~kInPrompt;
  return count != 0 ? fmaf(-penalties.frequency, static_cast<float>(count), logit) - penalties.presence : logit;
}

struct History {
  const int32_t* tokens = nullptr;
  int32_t length = 0;
  int32_t prompt_length = 0;
};

struct AdjustmentsView {
  FlatRows bias_tokens;
  FlatRows bias_values;
  int32_t bias_columns = 0;
  FlatRows history;
  int32_t history_columns = 0;
  const int32_t* history_lengths = nullptr;
  const int32_t* prompt_lengths = nullptr;
  RowParameter<float> repetition{.value = 1.0F};
  RowParameter<float> frequency;
  RowParameter<float> presence;
  FlatRows allowed;

  SPARSEMLA_PORTABLE bool any() const { return bias_columns > 0 || history.data != nullptr || allowed.data != nullptr; }

  SPARSEMLA_PORTABLE const int32_t* bias_tokens_of(int32_t request) const {
    return bias_tokens.row_of<const int32_t>(request);
  }
  SPARSEMLA_PORTABLE const float* bias_values_of(int32_t request) const {
    return bias_values.row_of<const float>(request);
  }
  SPARSEMLA_PORTABLE const uint32_t* allowed_of(int32_t row) const { return allowed.row_of<const uint32_t>(row); }

  SPARSEMLA_PORTABLE Penalties penalties_of(int32_t request) const {
    return {repetition.at(request), frequency.at(request), presence.at(request)};
  }

  SPARSEMLA_PORTABLE History history_of(int32_t request) const {
    return {history.row_of<const int32_t>(request),
            history_lengths != nullptr ? clamp_to(history_lengths[request], 0, history_columns) : history_columns,
            prompt_lengths != nullptr ? prompt_lengths[request] : 0};
  }
};

}  // namespace sparsemla
