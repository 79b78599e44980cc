// Checked arguments of sampling. Rows are aligned only to their element size.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/philox.h"
#include "core/views.h"
#include "sparsemla/sample.h"

namespace sparsemla {

template <class T>
struct RowParameter {
  T value{};
  const T* values = nullptr;  // Overrides `value`.
  bool per_row = false;       // Otherwise `values` has one entry for all rows.

  SPARSEMLA_PORTABLE T at(int32_t row) const { return values == nullptr ? value : values[per_row ? row : 0]; }
};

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

struct SampleProblem {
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
  SPARSEMLA_PORTABLE uint32_t draw(int32_t row) const {
    return uniform_31_bits(seed.at(row), offset.at(row), seed.per_row ? 0 : row);
  }
};

}  // namespace sparsemla
