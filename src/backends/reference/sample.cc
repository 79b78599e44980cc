#include <cmath>
#include <span>

#include "backends/interruption.h"
#include "backends/reference/candidates.h"
#include "backends/reference/kernels.h"
#include "backends/reference/sample_row.h"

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

// What the filters keep, best first. There is at least one candidate.
std::span<Candidate> filter(const SampleProblem& problem, int32_t request, Candidates<float>& candidates) {
  const int32_t top_k = problem.top_k.at(request);
  const std::span<Candidate> ranked = candidates.best(top_k > 0 ? top_k : problem.vocabulary);
  const float temperature = problem.temperature.at(request);
  if (!(temperature > 0.0F)) return ranked.first(1);
  const Weigher weigh{ranked.front().value, temperature};

  size_t likely = 1;
  while (likely < ranked.size() && !(weigh(ranked[likely]) < problem.min_p.at(request))) ++likely;
  const std::span<Candidate> kept = ranked.first(likely);

  const float top_p = problem.top_p.at(request);
  if (top_p >= 1.0F) return kept;
  std::span<Candidate> whole = kept;
  if (problem.rule == SampleRule::kTopPFirst) whole = ranked;
  if (problem.rule == SampleRule::kJoint) whole = candidates.all();
  return weigh.prefix_reaching(kept, top_p * weigh.sum(whole));
}

// The workspace holds the candidates, then these.
struct Scratch {
  size_t adjusted_logits;
  size_t occurrences;
  size_t drawn;
  size_t end;

  explicit Scratch(const SampleProblem& problem)
      : adjusted_logits(Candidates<float>::bytes_for(problem.vocabulary)),
        occurrences(adjusted_logits + row_bytes(problem)),
        drawn(occurrences + row_bytes(problem)),
        end(drawn + problem.drafts.rows * sizeof(int32_t)) {}

  static size_t row_bytes(const SampleProblem& problem) {
    return problem.adjustments.any() ? problem.vocabulary * sizeof(float) : 0;
  }
};

int32_t sample_row(const SampleProblem& problem, int32_t row, std::byte* workspace) {
  const RowPlace place = problem.drafts.place_of(row);
  if (!problem.can_draw(place)) return kNoToken;
  Distribution raw{.logits = problem.logits.row(row), .dtype = problem.logits.dtype, .vocabulary = problem.vocabulary};
  Distribution target = raw;
  if (problem.adjustments.any()) {
    const Scratch scratch(problem);
    auto* values = reinterpret_cast<float*>(workspace + scratch.adjusted_logits);
    adjust_logits(problem, row, place, values, reinterpret_cast<uint32_t*>(workspace + scratch.occurrences));
    target = {.logits = values, .vocabulary = problem.vocabulary};
  }
  Candidates<float> candidates(workspace);
  for (int32_t token = 0; token < problem.vocabulary; ++token) candidates.offer(target.logit(token), token);
  if (candidates.all().empty()) return kNoToken;

  const std::span<Candidate> kept = filter(problem, place.request, candidates);
  target.best = kept.front().value;
  target.temperature = problem.temperature.at(place.request);
  target.last_logit = kept.back().value;
  target.last_token = kept.back().index;
  const Weigher weigh{target.best, target.temperature};
  const double uniform = std::ldexp(problem.draw(place.request, place.depth), -31);
  int32_t token = weigh.prefix_reaching(kept, uniform * weigh.sum(kept)).back().index;
  if (problem.drafts.probs.data != nullptr) token = sample_by_rejection(problem, row, place, target, token);

  if (problem.logprobs.given()) {
    raw.best = -kInfinity;
    for (int32_t other = 0; other < problem.vocabulary; ++other) raw.best = std::fmax(raw.best, raw.logit(other));
    const Distribution& described = problem.logprobs.filtered ? target : raw;
    write_logprobs(problem.logprobs, row, described, described.total_weight(), token);
  }
  return token;
}

}  // namespace

size_t sample_workspace(const SampleProblem& problem, int /*device*/) { return Scratch(problem).end; }

Status sample(const SampleProblem& problem, const Launch& launch) {
  auto* drawn = reinterpret_cast<int32_t*>(launch.workspace + Scratch(problem).drawn);
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    problem.write_token(row, sample_row(problem, row, launch.workspace), drawn);
  }
  follow_paths(problem.drafts, drawn);
  return {};
}

}  // namespace sparsemla::reference
