// Checked arguments of attention.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/views.h"
#include "formats/cache_view.h"
#include "masks/mask_view.h"

namespace sparsemla {

// A row's keys form a list. A *place* in it is a column of `indices`, or the logical index itself when dense.
struct KeysView {
  bool given = false;
  bool sparse = false;
  bool physical = false;
  bool bounded_by_request = false;  // Logical indices must be below L + S; not so for extra keys.
  CacheView cache;
  Matrix<const int32_t> indices;
  int32_t columns = 0;
  const int32_t* lengths = nullptr;

  // Logical indices from here on are skipped.
  SPARSEMLA_PORTABLE int32_t index_limit(const Request& request) const {
    return bounded_by_request ? min_of(request.length(), cache.capacity()) : cache.capacity();
  }

  // Whether the row has entries past the page table, which it would miss.
  SPARSEMLA_PORTABLE bool overruns(const Token& token) const {
    if (!given || physical) return false;
    if (bounded_by_request) return token.request.length() > cache.capacity();
    return !sparse && !token.is_padding() && lengths[token.row()] > cache.capacity();
  }

  // The places in the list of a row that is not padding.
  SPARSEMLA_PORTABLE int32_t list_length(const Request& request, int32_t row) const {
    if (!given) return 0;
    const int32_t most = sparse ? columns : index_limit(request);
    return lengths != nullptr ? clamp_to(lengths[row], 0, most) : most;
  }

  SPARSEMLA_PORTABLE int32_t index_at(int32_t row, int32_t place) const {
    return sparse ? indices.row(row)[place] : place;
  }

  SPARSEMLA_PORTABLE Entry entry(const Request& request, int32_t index) const {
    if (physical) return cache.slot_entry(index);
    return index < index_limit(request) ? cache.logical_entry(request.index, index) : Entry{};
  }
};

struct AttentionProblem {
  DType dtype = DType::kBFloat16;  // Of the queries and `out`, whose heads are all 16-byte aligned.
  Cube<const uint16_t> q_latent;   // [rows, heads, value width]
  Cube<const uint16_t> q_rope;     // [rows, heads, rope width] if that is not 0, however the caller passed it.
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t width = 0;  // The key width.
  BatchView batch;    // May be left out when all indices are slots.
  KeysView keys;
  KeysView extra;
  masks::MaskView mask;  // For `keys` alone. It shows everything when they are slots.
  float scale = 1.0F;
  const float* sinks = nullptr;
  int32_t splits = 0;  // 0 unless forced.
  bool batch_invariant = false;
  Cube<uint16_t> out;
  Matrix<float> lse;
  Matrix<float> max_logits;  // Optional; -inf for a row that sees no key.

  // Both caches have the same.
  SPARSEMLA_PORTABLE HeadShape head_shape() const { return keys.cache.layout.head_shape(); }

  // Whether all keys are listed, under a mask that is causal or shows everything.
  bool is_plainly_sparse() const {
    return keys.sparse && (extra.sparse || !extra.given) && !mask.has_bias() && (mask.shows_all() || mask.is_causal());
  }

  // All results of such a row are NaN.
  SPARSEMLA_PORTABLE bool overruns(const Token& token) const { return keys.overruns(token) || extra.overruns(token); }

  // Without a batch each row is a request of its own, and none is padding.
  SPARSEMLA_PORTABLE Token token(int32_t row) const {
    return batch.given() ? batch.token(row) : Token{{.index = 0, .first_row = row, .new_tokens = 1}, 0};
  }
};

struct MergeAttentionProblem {
  AnyRows outs;            // [parts, rows, heads, value_width]
  Cube<const float> lses;  // [parts, rows, heads]
  int32_t parts = 0;
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t value_width = 0;
  const float* sinks = nullptr;
  AnyRows out;
  Matrix<float> lse;
};

}  // namespace sparsemla
