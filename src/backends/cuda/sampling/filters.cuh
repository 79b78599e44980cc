// One row's parameters, in the form that the search uses.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/mass.cuh"
#include "backends/problems/sample.h"

namespace sparsemla::gpu::sampling {

struct Filters {
  int32_t top_k;  // 0 keeps all. 1 also stands for the other ways to ask for the first candidate.
  Weigher softmax;
  float temperature;  // min_p cuts at the best logit plus these two multiplied; nowhere if that is NaN.
  float log_min_p;
  float search_depth;  // No search by mass is expected to end further below the best logit.
  bool has_top_p;
  bool has_nan;  // If so, nothing else counts.
  SampleRule rule;
  Fraction top_p;
  Fraction draw;

  __device__ bool sums_whole_row() const { return rule == SampleRule::kJoint && top_k != 0; }

  __device__ static Filters of(const SampleProblem& problem, int32_t row) {
    const int32_t top_k = problem.top_k.at(row);
    const float temperature = problem.temperature.at(row);
    const float top_p = problem.top_p.at(row);
    const float min_p = problem.min_p.at(row);
    const uint32_t draw = problem.draw(row);

    const bool greedy = !(temperature > 0.0F) || top_p <= 0.0F || min_p > 1.0F;
    const bool has_top_p = top_p < 1.0F && !greedy;
    // The logits that weigh under spare / vocabulary add up to less than the share that lies beyond every target.
    const float spare = has_top_p ? 1.0F - top_p : static_cast<float>(0x80000000 - draw) * 0x1p-31F;
    const int32_t limit = top_k < problem.vocabulary ? max(top_k, 0) : 0;
    return {.top_k = greedy ? 1 : limit,
            .softmax = Weigher::softmax(temperature, problem.vocabulary),
            .temperature = temperature,
            .log_min_p = min_p > 0.0F && !greedy ? logf(min_p) : kNaN,
            .search_depth = temperature * __logf(__fdividef(static_cast<float>(problem.vocabulary), spare)),
            .has_top_p = has_top_p,
            .has_nan = problem.has_nan_parameter(row),
            .rule = has_top_p ? problem.rule : SampleRule::kMinPFirst,  // The rules differ only in top_p's sum.
            .top_p = __float2ull_rz(top_p * 0x1p64F),
            .draw = Fraction{draw} << 33};
  }
};

}  // namespace sparsemla::gpu::sampling
