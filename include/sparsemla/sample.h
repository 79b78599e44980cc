#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "sparsemla/execution.h"

namespace sparsemla {

// A parameter of sampling: `value` for all rows, unless `values` is given. `values` is on the logits' device and
// contiguous, with one entry a row, or of rank 0 for all rows. It is f32, int32 or (for a uint64_t) int64.
template <class T>
struct PerRow {
  T value{};
  Tensor values{};
};

// Like PerRow<uint64_t>, but one of the two is required: a default would give the same tokens at every call.
struct Seed {
  std::optional<uint64_t> value{};
  Tensor values{};
};

// Which sum top_p is a share of.
enum class SampleRule { kMinPFirst, kTopPFirst, kJoint };

// What changes the logits before the filters, in this order. All are optional, and `logits` itself is never written.
// Ids that are no tokens, such as -1, are skipped.
struct LogitAdjustments {
  Tensor bias_tokens{};      // int32 [..., n]. Of a token's several entries the last counts.
  Tensor bias_values{};      // f32 [..., n]
  Tensor history{};          // int32 [..., length]: the prompt, then the output so far. The penalties need it.
  Tensor history_lengths{};  // Contiguous int32, one entry a row. By default all of `history` counts.
  Tensor prompt_lengths{};   // The same. By default all of `history` is output.
  PerRow<float> repetition_penalty{1.0F};
  PerRow<float> frequency_penalty{0.0F};
  PerRow<float> presence_penalty{0.0F};
  Tensor allowed{};  // int32 [..., ceil(vocabulary / 32)]: bit i % 32 of word i / 32 permits token i.
};

struct LogprobsArgs {
  std::optional<int32_t> top{};  // Setting it asks for logprobs, with this many of the best tokens: 0 to 128.
  bool filtered = false;         // Describe the distribution that was drawn from, and not the raw logits.
  Tensor out_chosen{};           // Contiguous f32, one entry a row.
  Tensor out_rank{};             // Contiguous int32, one entry a row. The best token has rank 1.
  Tensor out_top_values{};       // f32 [..., top]
  Tensor out_top_tokens{};       // int32 [..., top]
};

struct SampleArgs {
  Tensor logits;  // f32, bf16 or fp16 [..., vocabulary]
  PerRow<int32_t> top_k{0};
  PerRow<float> temperature{1.0F};
  PerRow<float> top_p{1.0F};
  PerRow<float> min_p{0.0F};
  SampleRule rule = SampleRule::kMinPFirst;
  Seed seed;
  PerRow<uint64_t> offset{0};
  Tensor out_tokens;  // Contiguous int32, one entry a row.
  Tensor out_valid;   // Contiguous bool, one entry a row.
  LogitAdjustments adjustments{};
  LogprobsArgs logprobs{};
};
Status sample(const SampleArgs& args, const Execution& execution = {});
Status workspace_size(const SampleArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
