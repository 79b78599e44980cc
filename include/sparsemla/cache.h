#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "sparsemla/batch.h"
#include "sparsemla/execution.h"
#include "sparsemla/norm_rope.h"
#include "sparsemla/status.h"
#include "sparsemla/tensor.h"

namespace sparsemla {

enum class Format {
  kBf16,
  kFp16,
  kFp8,
  kDeepseekV32,
  kGlm5Nope,
  kDeepseekV4,
  kIndexFp8,
  kDeepseekV41,
  kDeepseekV41Fp4,
  kIndexFp4
};

std::string_view format_name(Format format);
Status parse_format(std::string_view name, Format& format);

struct PagedCache {
  Tensor data;  // [pages, page_size, row] or [pages, page_size, 1, row]
  Format format = Format::kBf16;
  Tensor page_table;           // Optional int32 [requests, pages a request]; -1 is a hole.
  std::optional<float> scale;  // fp8 only. Writing requires it; reading without it takes 1.
  // Optional, when `data` holds no scales: f32 [pages, page_size] for index_fp8, and bytes [pages, page_size, groups]
  // for deepseek_v41, deepseek_v41_fp4 and index_fp4.
  Tensor scales;

  // Several key heads. With `values`, `data` holds keys, [pages, page_size, G, width], in bf16, fp16 or fp8.
  Tensor values;                     // Optional [pages, page_size, G, value width]
  std::optional<float> value_scale;  // What `scale` is to the keys.
  Tensor head_scales;                // Optional f32 [G], in place of `scale`.
  Tensor value_head_scales;          // Optional f32 [G], in place of `value_scale`.

  bool given() const { return data.given(); }
};

// The channels of one entry of `cache`, or of one key if it has values.
Status cache_width(const PagedCache& cache, int& width);

// Checks the values of the lengths, offsets and page ids, and waits for the stream. validate.h can check more.
Status validate(const Batch& batch, const PagedCache& cache, const Execution& execution = {});
// Likewise for a cache that holds one entry for every `kpool` tokens.
Status validate(const Batch& batch, const PagedCache& cache, int kpool, const Execution& execution = {});

enum class ScaleRule { kPow2, kAmax };

// With `rope`, `norm` or `rotation`, the rows must be 16-byte aligned.
struct AppendArgs {
  PagedCache cache;
  Tensor rows;   // f32, bf16 or fp16 [T, width], or [T, 512] with `rope`, or [T, G, width] with `values`
  Batch batch;   // Needed without `slots`.
  Tensor slots;  // Optional int32 or int64 [T]
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  Tensor rope;        // Optional [T, 64] in the type of `rows`
  Norm norm;          // Optional.
  Rotation rotation;  // Optional.
  Tensor values;      // For a cache with values: [T, G, value width] in the type of `rows`.
};
Status append(const AppendArgs& args, const Execution& execution = {});

struct GatherArgs {
  PagedCache cache;
  Tensor slots;       // int32 [n]
  Tensor out;         // f32 [n, width], or [n, G, width] for a cache with values
  Tensor out_values;  // For such a cache: f32 [n, G, value width]
};
Status gather(const GatherArgs& args, const Execution& execution = {});

}  // namespace sparsemla
