#pragma once

#include <cstddef>
#include <cstdint>

#include "sparsemla/sample.h"

namespace sparsemla {

// What `sample` takes for each row, `verify` takes for each request. Only `allowed` and the logprobs stay with the
// rows.
struct VerifyArgs {
  Tensor logits;         // f32, bf16 or fp16 [rows, vocabulary]
  Tensor drafts;         // int32 [rows]: the token that each row was fed. That of a request's first row is ignored.
  Tensor row_offsets;    // int32 [requests + 1]
  Tensor parents{};      // int32 [rows], counted from the request's first row. By default each request is a chain.
  Tensor draft_probs{};  // f32 [rows, vocabulary]: the distribution that a row's children were drawn from.
  PerRow<int32_t> top_k{0};
  PerRow<float> temperature{1.0F};
  PerRow<float> top_p{1.0F};
  PerRow<float> min_p{0.0F};
  SampleRule rule = SampleRule::kMinPFirst;
  Seed seed;
  PerRow<uint64_t> offset{0};
  Tensor out_tokens;   // int32 [rows]: from a request's first row on, the accepted drafts and a new token, then -1.
  Tensor out_lengths;  // int32 [requests]
  Tensor out_rows;     // int32 [rows]: the row that gave each of those tokens, then -1.
  Tensor out_valid;    // bool [requests]: whether there is a new token.
  LogitAdjustments adjustments{};
  LogprobsArgs logprobs{};
};
Status verify(const VerifyArgs& args, const Execution& execution = {});
Status workspace_size(const VerifyArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
