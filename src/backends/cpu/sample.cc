#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/ranking.h"
#include "backends/cpu/selector.h"
#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

constexpr int32_t kNoToken = -1;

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

class Sample {
 public:
  Sample(const SampleProblem& problem, Arena& arena)
      : problem_(problem),
        selector_(arena, problem.rows, problem.vocabulary, kLargestShortlist),
        workers_(scratch_workers(problem.rows, Ranking::scratch_floats(problem.vocabulary) * sizeof(float))),
        windows_(arena.take<float>(workers_, Ranking::scratch_floats(problem.vocabulary))) {}

  void run() const {
    const int workers = std::min(workers_, selector_.row_workers(problem_.rows));
    parallel_for(problem_.rows, workers, [&](int64_t row, int worker) {
      const int32_t token = sample_row(static_cast<int32_t>(row), worker);
      problem_.out_tokens[row] = std::max(token, 0);
      problem_.out_valid[row] = token != kNoToken ? 1 : 0;
    });
  }

 private:
  Logits logits_of(int32_t row) const {
    return {{problem_.logits.row(row), problem_.logits.dtype}, problem_.vocabulary};
  }

  int32_t sample_row(int32_t row, int worker) const {
    if (problem_.has_nan_parameter(row)) return kNoToken;
    const Logits logits = logits_of(row);
    const bool only_first = !(problem_.temperature.at(row) > 0.0F) || problem_.min_p.at(row) > 1.0F;
    const int32_t top_k = only_first ? 1 : problem_.top_k.at(row);
    const bool shortlisted = top_k > 0 && top_k <= kLargestShortlist;

    const Chosen<float> best = selector_.choose(logits.row, {0, logits.count}, shortlisted ? top_k : 1, worker);
    if (best.count == 0) return kNoToken;
    const float top = *std::max_element(best.keys, best.keys + best.count);
    if (!shortlisted) return draw(logits, top, row, worker);
    return best.columns[best.count == 1 ? 0 : draw({{best.keys}, best.count}, top, row, worker)];
  }

  // Returns a column of `logits`, which are the row's or the best of them. `top` is the largest.
  int32_t draw(const Logits& logits, float top, int32_t row, int worker) const {
    const float temperature = problem_.temperature.at(row);
    const Tempering tempering = Tempering::of(temperature).given_best(top);
    // A rate of 0 would make NaN of an infinite difference of logits.
    const Weighting weighting{top, tempering.gain, std::max(tempering.rate, FLT_TRUE_MIN)};
    const Ranking ranking(logits, weighting, windows_.row(worker));

    const int32_t top_k = problem_.top_k.at(row);
    const float top_p = problem_.top_p.at(row);
    const float least = least_logit(top, temperature, problem_.min_p.at(row));

    // The prefix of whose mass top_p is a share, unless the rule is joint.
    const bool min_p_waits = top_p < 1.0F && problem_.rule != SampleRule::kMinPFirst;
    Prefix ranked = ranking.down_to(min_p_waits ? -FLT_MAX : least);
    if (top_k > 0 && top_k < ranked.whole.count) ranked = ranking.shortest(ranked, Measure::kCount, top_k);

    Prefix kept = least > ranked.worst() ? ranking.down_to(least) : ranked;
    if (top_p < 1.0F) {
      const bool joint = problem_.rule == SampleRule::kJoint && top_k > 0;
      const double total =
          joint ? logits_of(row).survey(-FLT_MAX, kInfinity, weighting).band.mass : ranking.mass(ranked);
      if (top_p * total < ranking.mass(kept)) kept = ranking.shortest(kept, Measure::kMass, top_p * total);
    }
    const double uniform = std::ldexp(problem_.draw(row), -31);
    return ranking.last_column(ranking.shortest(kept, Measure::kMass, uniform * ranking.mass(kept)));
  }

  const SampleProblem& problem_;
  Selector<float> selector_;
  int workers_;
  Matrix<float> windows_;
};

}  // namespace

Kernel<SampleProblem> sample_kernel() { return kernel_of<Sample, SampleProblem>(); }

}  // namespace sparsemla::cpu
