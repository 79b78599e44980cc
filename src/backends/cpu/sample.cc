#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/ranking.h"
#include "backends/cpu/selector.h"
#include "backends/cpu/threads.h"
#include "backends/reference/sample_row.h"

namespace sparsemla::cpu {
namespace {

using reference::Distribution;

// Up to this top_k the candidates are set apart first, and all later passes read only them.
constexpr int32_t kLargestShortlist = 4096;

// The least logit that weighs `min_p`, which is at most 1.
float least_logit(float top, float temperature, float min_p) {
  if (!(min_p > 0.0F)) return -FLT_MAX;
  if (top == kInfinity) return top;
  if (temperature == kInfinity) return -FLT_MAX;
  const double bound = std::max(top + temperature * std::log(double{min_p}), double{-FLT_MAX});
  const auto nearest = static_cast<float>(bound);
  return nearest < bound ? std::nextafter(nearest, kInfinity) : nearest;
}

// Columns of some logits: the one that was drawn, and, if it is needed, the last that the filters keep.
struct Draw {
  int32_t drawn = 0;
  int32_t last = 0;
};

class Sample {
 public:
  Sample(const SampleProblem& problem, Arena& arena)
      : problem_(problem),
        rows_(std::max(problem.rows, 1)),
        adjusted_columns_(problem.adjustments.any() ? problem.vocabulary : 0),
        selector_(arena, rows_, problem.vocabulary, kLargestShortlist),
        workers_(scratch_workers(
            rows_, (Ranking::scratch_floats(problem.vocabulary) + 2 * int64_t{adjusted_columns_}) * sizeof(float))),
        windows_(arena.take<float>(workers_, Ranking::scratch_floats(problem.vocabulary))),
        adjusted_logits_(arena.take<float>(workers_, adjusted_columns_)),
        occurrences_(arena.take<uint32_t>(workers_, adjusted_columns_)),
        drawn_(arena.take<int32_t>(problem.drafts.rows)) {}

  void run() const {
    const int workers = std::min(workers_, selector_.row_workers(rows_));
    parallel_for(problem_.rows, workers, [&](int64_t index, int worker) {
      const auto row = static_cast<int32_t>(index);
      problem_.write_token(row, sample_row(row, worker), drawn_);
    });
    reference::follow_paths(problem_.drafts, drawn_);
  }

 private:
  Logits raw_logits(int32_t row) const {
    return {{problem_.logits.row(row), problem_.logits.dtype}, problem_.vocabulary};
  }

  Logits adjusted_logits(int32_t row, const RowPlace& place, int worker) const {
    if (!problem_.adjustments.any()) return raw_logits(row);
    reference::adjust_logits(problem_, row, place, adjusted_logits_.row(worker), occurrences_.row(worker));
    return {{adjusted_logits_.row(worker)}, problem_.vocabulary};
  }

  int32_t sample_row(int32_t row, int worker) const {
    const RowPlace place = problem_.drafts.place_of(row);
    if (!problem_.can_draw(place)) return kNoToken;
    const Logits logits = adjusted_logits(row, place, worker);
    const float temperature = problem_.temperature.at(place.request);
    const bool only_first = !(temperature > 0.0F) || problem_.min_p.at(place.request) > 1.0F;
    const int32_t top_k = only_first ? 1 : problem_.top_k.at(place.request);
    const bool shortlisted = top_k > 0 && top_k <= kLargestShortlist;

    const Chosen<float> best = selector_.choose(logits.row, {0, logits.count}, shortlisted ? top_k : 1, worker);
    if (best.count == 0) return kNoToken;
    const float top = *std::max_element(best.keys, best.keys + best.count);
    Draw result;
    if (shortlisted) {
      if (best.count > 1) result = draw({{best.keys}, best.count}, logits, top, place, worker);
      result = {best.columns[result.drawn], best.columns[result.last]};
    } else {
      result = draw(logits, logits, top, place, worker);
    }

    const Distribution target{logits.row.data, logits.row.dtype,           logits.count, top,
                              temperature,     logits.row.at(result.last), result.last};
    const bool rejects = problem_.drafts.probs.data != nullptr;
    const int32_t token = rejects ? sample_by_rejection(problem_, row, place, target, result.drawn) : result.drawn;
    if (problem_.logprobs.filtered) {
      write_logprobs(problem_.logprobs, row, target, target.total_weight(), token);
    } else if (problem_.logprobs.given()) {
      write_raw_logprobs(row, token, worker);
    }
    return token;
  }

  void write_raw_logprobs(int32_t row, int32_t token, int worker) const {
    const Logits logits = raw_logits(row);
    const float top = selector_.choose(logits.row, {0, logits.count}, 1, worker).keys[0];
    const Tempering tempering = Tempering::of(1.0F).given_best(top);
    const double total = logits.survey(-FLT_MAX, kInfinity, {top, tempering.gain, tempering.rate}).band.mass;
    write_logprobs(problem_.logprobs, row, Distribution{logits.row.data, logits.row.dtype, logits.count, top}, total,
                   token);
  }

  // `logits` are `whole_row` or the best of it. `top` is the largest.
  Draw draw(const Logits& logits, const Logits& whole_row, float top, const RowPlace& place, int worker) const {
    const float temperature = problem_.temperature.at(place.request);
    const Tempering tempering = Tempering::of(temperature).given_best(top);
    // A rate of 0 would make NaN of an infinite difference of logits.
    const Weighting weighting{top, tempering.gain, std::max(tempering.rate, FLT_TRUE_MIN)};
    const Ranking ranking(logits, weighting, windows_.row(worker));

    const int32_t top_k = problem_.top_k.at(place.request);
    const float top_p = problem_.top_p.at(place.request);
    const float least = least_logit(top, temperature, problem_.min_p.at(place.request));

    // The prefix of whose mass top_p is a share, unless the rule is joint.
    const bool min_p_waits = top_p < 1.0F && problem_.rule != SampleRule::kMinPFirst;
    Prefix ranked = ranking.down_to(min_p_waits ? -FLT_MAX : least);
    if (top_k > 0 && top_k < ranked.whole.count) ranked = ranking.shortest(ranked, Measure::kCount, top_k);

    Prefix kept = least > ranked.worst() ? ranking.down_to(least) : ranked;
    if (top_p < 1.0F) {
      const bool joint = problem_.rule == SampleRule::kJoint && top_k > 0;
      const double total = joint ? whole_row.survey(-FLT_MAX, kInfinity, weighting).band.mass : ranking.mass(ranked);
      if (top_p * total < ranking.mass(kept)) kept = ranking.shortest(kept, Measure::kMass, top_p * total);
    }
    const double uniform = std::ldexp(problem_.draw(place.request, place.depth), -31);
    const int32_t drawn = ranking.last_column(ranking.shortest(kept, Measure::kMass, uniform * ranking.mass(kept)));
    if (!problem_.needs_distribution()) return {drawn, drawn};
    return {drawn, ranking.last_column(ranking.shortest(kept, Measure::kCount, kept.whole.count + kept.ties))};
  }

  const SampleProblem& problem_;
  int32_t rows_;
  int32_t adjusted_columns_;
  Selector<float> selector_;
  int workers_;
  Matrix<float> windows_;
  Matrix<float> adjusted_logits_;
  Matrix<uint32_t> occurrences_;
  int32_t* drawn_;
};

}  // namespace

Kernel<SampleProblem> sample_kernel() { return kernel_of<Sample, SampleProblem>(); }

}  // namespace sparsemla::cpu
