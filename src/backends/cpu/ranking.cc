#include "backends/cpu/ranking.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

constexpr int32_t kMaxSurveyParts = 64;

double amount_of(const Band& band, Measure measure) { return measure == Measure::kCount ? band.count : band.mass; }

// A value in (low, high].
float pivot_in(const Band& band) {
  const auto middle = static_cast<float>((double{band.low} + band.high) / 2);
  return middle > band.low ? middle : band.high;
}

}  // namespace

Survey Logits::survey(float low, float high, Weighting weighting) const {
  // The sums are cut this way whatever the number of threads.
  const int32_t pieces = std::clamp(count / (8 * kKeyBlock), 1, kMaxSurveyParts);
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
  const float power = (logit * weighting_.gain - weighting_.top * weighting_.gain) * weighting_.rate;
  return power >= FLT_MIN_EXP - 1 ? std::exp2(power) : 0.0;
}

double Ranking::mass(const Prefix& prefix) const {
  return prefix.whole.mass + (prefix.ties > 0 ? prefix.ties * weight(prefix.last) : 0.0);
}

// Empty if they do not fit.
Logits Ranking::copy_between(const Logits& from, float low, float high) const {
  int32_t kept = 0;
  from.row.for_each_block({0, from.count}, [&](const float* logits, int32_t size, int32_t /*first*/) {
    if (kept <= window_) kept += keep_logits(logits, size, low, high, scratch_ + kept);
  });
  return {{scratch_}, kept <= window_ ? kept : 0};
}

// Most of the mass usually lies in the few logits that weigh at least 2^-16. If they reach the target, the search
// goes on among them alone.
void Ranking::try_likely_logits(double target, Band& open, Logits& source) const {
  constexpr float kLikelyPowers = 16.0F;
  const float low = weighting_.top - kLikelyPowers / weighting_.rate / weighting_.gain;
  if (!(low > open.low)) return;
  const Logits likely = copy_between(source, low, open.high);
  const Band band = likely.survey(low, open.high, weighting_).band;
  if (band.count == 0 || band.mass < target) return;
  open = band;
  source = likely;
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
  if (measure == Measure::kMass) try_likely_logits(target, open, source);
  while (open.low < open.high) {
    if (open.count <= std::min(window_, source.count / 2)) source = copy_between(source, open.low, open.high);
    const auto [upper, below] = source.survey(pivot_in(open), open.high, weighting_);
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
