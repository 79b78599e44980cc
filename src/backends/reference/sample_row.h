// The steps of sampling before and after the filters, which the cpu back end shares.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/problems/sample.h"

namespace sparsemla::reference {

// Fills `values` with the row's adjusted logits. `occurrences` is scratch memory. Both have a vocabulary's entries.
void adjust_logits(const SampleProblem& problem, int32_t row, const RowPlace& place, float* values,
                   uint32_t* occurrences);

// The softmax over a row's ranking, from the best token up to `last_token`.
struct Distribution {
  const void* logits = nullptr;
  DType dtype = DType::kFloat32;
  int32_t vocabulary = 0;
  float best = 0.0F;
  float temperature = 1.0F;
  float last_logit = -FLT_MAX;
  int32_t last_token = INT32_MAX;

  float logit(int32_t token) const { return load_float(logits, dtype, token); }
  bool has(int32_t token, float value) const {
    return value > last_logit || (value == last_logit && token <= last_token);
  }
  double log_weight(float value) const { return value == best ? 0.0 : (double{value} - best) / temperature; }
  double weight(int32_t token) const;
  double total_weight() const;
};

// The token of a row that has draft probabilities. It is `drawn` if the row has no children.
int32_t sample_by_rejection(const SampleProblem& problem, int32_t row, const RowPlace& place,
                            const Distribution& target, int32_t drawn);

void write_logprobs(const LogprobsView& out, int32_t row, const Distribution& distribution, double total_weight,
                    int32_t token);

// The last step of `verify`.
void follow_paths(const DraftsView& drafts, const int32_t* drawn);

}  // namespace sparsemla::reference
