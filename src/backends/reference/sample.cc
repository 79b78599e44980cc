#include <cmath>
#include <span>

#include "backends/reference/candidates.h"
#include "backends/reference/kernels.h"

namespace sparsemla::reference {
namespace {

using Candidate = Candidates<float>::Candidate;

struct Weigher {
  double best;
  double temperature;

  double operator()(const Candidate& candidate) const {
    if (best == kInfinity) return candidate.value == kInfinity ? 1.0 : 0.0;
    return std::exp((candidate.value - best) / temperature);
  }

  double sum(std::span<const Candidate> candidates) const {
    double total = 0.0;
    for (const Candidate& candidate : candidates) total += (*this)(candidate);
    return total;
  }

  // The shortest non-empty prefix whose sum reaches `target`; all, if none does.
  std::span<Candidate> prefix_reaching(std::span<Candidate> candidates, double target) const {
    double total = 0.0;
    for (size_t count = 1; count < candidates.size(); ++count) {
      total += (*this)(candidates[count - 1]);
      if (total >= target) return candidates.first(count);
    }
    return candidates;
  }
};

// There is at least one candidate.
int32_t draw_token(const SampleProblem& problem, int32_t row, Candidates<float>& candidates) {
  const int32_t top_k = problem.top_k.at(row);
  const std::span<Candidate> ranked = candidates.best(top_k > 0 ? top_k : problem.vocabulary);
  const float temperature = problem.temperature.at(row);
  if (!(temperature > 0.0F)) return ranked.front().index;
  const Weigher weigh{ranked.front().value, temperature};

  size_t likely = 1;
  while (likely < ranked.size() && !(weigh(ranked[likely]) < problem.min_p.at(row))) ++likely;
  std::span<Candidate> kept = ranked.first(likely);

  if (const float top_p = problem.top_p.at(row); top_p < 1.0F) {
    std::span<Candidate> whole = kept;
    if (problem.rule == SampleRule::kTopPFirst) whole = ranked;
    if (problem.rule == SampleRule::kJoint) whole = candidates.all();
    kept = weigh.prefix_reaching(kept, top_p * weigh.sum(whole));
  }
  const double uniform = std::ldexp(problem.draw(row), -31);
  return weigh.prefix_reaching(kept, uniform * weigh.sum(kept)).back().index;
}

}  // namespace

size_t sample_workspace(const SampleProblem& problem, int /*device*/) {
  return Candidates<float>::bytes_for(problem.vocabulary);
}

Status sample(const SampleProblem& problem, const Launch& launch) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    Candidates<float> candidates(launch.workspace);
    const std::byte* logits = problem.logits.row(row);
    for (int32_t token = 0; token < problem.vocabulary; ++token) {
      candidates.offer(load_float(logits, problem.logits.dtype, token), token);
    }
    const bool valid = !candidates.all().empty() && !problem.has_nan_parameter(row);
    problem.out_tokens[row] = valid ? draw_token(problem, row, candidates) : 0;
    problem.out_valid[row] = valid ? 1 : 0;
  }
  return {};
}

}  // namespace sparsemla::reference
