#include "backends/cpu/ranking.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

constexpr int32_t kMaxSurveyParts = 64;

double amount_of(const Band& band, Measure measure) { return measure == Measure::kCount ? band.count : band.mass; }

}  // namespace

int32_t Logits::parts() const { return std::clamp(count / (8 * kKeyBlock), 1, kMaxSurveyParts); }

Survey Logits::survey(float low, float high, const Weighting* weighting) const {
  const int32_t pieces = parts();
  const auto survey_part = [&](int64_t part) {
    Survey survey;
    row.for_each_block(part_of({0, count}, pieces, part), [&](const float* logits, int32_t size, int32_t /*first*/) {
      survey.add(survey_logits(logits, size, low, high, weighting));
    });
    return survey;
  };
  if (pieces == 1) return survey_part(0);
  Survey surveys[kMaxSurveyParts];
  parallel_for(pieces, [&](int64_t part) { surveys[part] = survey_part(part); });
  for (int32_t part = 1; part < pieces; ++part) surveys[0].add(surveys[part]);
  return surveys[0];
}

double Ranking::weight(float logit) const {
  if (logit == weighting_.top) return 1.0;
  const float power = (logit - weighting_.top) * weighting_.rate;
  return power >= FLT_MIN_EXP - 1 ? std::exp2(power) : 0.0;
}

double Ranking::mass(const Prefix& prefix) const {
  return prefix.whole.mass + (prefix.ties > 0 ? prefix.ties * weight(prefix.last) : 0.0);
}

// A value in (low, high].
float Ranking::pivot_in(const Band& band, Measure measure) const {
  // Mass sits near the top, so a search for it first tries those that weigh at least 2^-16 of the band's best.
  constexpr float kLikelyPowers = 16.0F;
  auto pivot = static_cast<float>((double{band.low} + band.high) / 2);
  if (measure == Measure::kMass) pivot = std::max(pivot, band.high - kLikelyPowers / weighting_.rate);
  return pivot > band.low ? pivot : band.high;
}

Logits Ranking::copy_band(const Logits& from, const Band& band) const {
  int32_t kept = 0;
  from.row.for_each_block({0, from.count}, [&](const float* logits, int32_t size, int32_t /*first*/) {
    kept += keep_logits(logits, size, band.low, band.high, scratch_ + kept);
  });
  return {{scratch_}, kept};
}

Prefix Ranking::end_in_ties(Prefix prefix, Measure measure, double target) const {
  const double each = measure == Measure::kCount ? 1.0 : weight(prefix.last);
  const double needed = std::ceil((target - amount_of(prefix.whole, measure)) / each);
  if (!(needed >= prefix.ties)) prefix.ties = needed > 1.0 ? static_cast<int32_t>(needed) : 1;
  return prefix;
}

Prefix Ranking::shortest(const Prefix& prefix, Measure measure, double target) const {
  if (prefix.ties > 0 && (prefix.whole.count == 0 || amount_of(prefix.whole, measure) < target)) {
    return end_in_ties(prefix, measure, target);
  }
  // The answer lies in `open`, whose `high` is always a logit, and `passed` holds all that are better.
  Band passed;
  Band open = prefix.whole;
  Logits source = logits_;
  while (open.low < open.high) {
    if (open.count <= std::min(kWindow, source.count / 2)) source = copy_band(source, open);
    const auto [upper, below] = source.survey(pivot_in(open, measure), open.high, &weighting_);
    // Rounding may leave the target just out of reach, which must not lead on to candidates that weigh nothing.
    const bool nothing_below = upper.count == open.count || (measure == Measure::kMass && weight(below) == 0.0);
    if (nothing_below || amount_of(passed, measure) + amount_of(upper, measure) >= target) {
      open = upper;
    } else {
      passed.add(upper);
      open = {.low = open.low, .high = below, .count = open.count - upper.count};
    }
  }
  return end_in_ties({passed, open.high, open.count}, measure, target);
}

int32_t Ranking::last_column(const Prefix& prefix) const {
  const KeyFilters<float>& filters = key_filters<float>();
  int32_t missing = prefix.ties;
  int32_t column = 0;
  logits_.row.for_each_block({0, logits_.count}, [&](const float* logits, int32_t size, int32_t first) {
    for (int32_t at = 0; missing > 0; ++at, --missing) {
      at += filters.find(logits + at, size - at, prefix.last);
      if (at == size) return;
      column = first + at;
    }
  });
  return column;
}

}  // namespace sparsemla::cpu
