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
};
Status sample(const SampleArgs& args, const Execution& execution = {});
Status workspace_size(const SampleArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
