// A checked norm and rotation, and the operation that only applies them.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/index_vector.h"
#include "core/views.h"

namespace sparsemla {

// A row's width, both ends of a norm and each half of a rotation are multiples of this.
inline constexpr int32_t kChannelStep = 8;
inline constexpr int32_t kMaxNormRopeWidth = 2048;
inline constexpr int32_t kMaxRotatedChannels = 256;

struct NormView {
  Range channels;  // Empty without a norm.
  AnyRows weight;  // Optional [channels.size()], 16-byte aligned.
  AnyRows bias;    // Likewise.
  float eps = 0.0F;
  bool unit_offset = false;
  bool centered = false;  // Whether the mean is subtracted first.

  SPARSEMLA_PORTABLE bool given() const { return !channels.empty(); }
};

struct RotationView {
  Range channels;             // Empty without a rotation.
  Matrix<const float> table;  // [table_rows, channels.size()], 16-byte aligned.
  int32_t table_rows = 0;
  IndexVector positions;  // Left out, they are the batch's.
  bool interleaved = false;
  bool inverse = false;

  SPARSEMLA_PORTABLE bool given() const { return !channels.empty(); }

  // A row's row of the table. It is -1 if the row is not to be rotated, and `table_rows` for any position past the
  // table.
  SPARSEMLA_PORTABLE int32_t table_row(const BatchView& batch, const Token& token, int32_t row) const {
    if (!given() || (!positions.given() && token.is_padding())) return -1;
    const int64_t position =
        positions.given() ? positions[row] : int64_t{token.position()} + batch.cache_start(token.request);
    return static_cast<int32_t>(clamp_to<int64_t>(position, -1, table_rows));
  }
};

struct NormRopeView {
  NormView norm;
  RotationView rotation;

  SPARSEMLA_PORTABLE bool given() const { return norm.given() || rotation.given(); }
};

struct NormRopeProblem {
  AnyRows x;    // [rows, heads, width], 16-byte aligned.
  AnyRows out;  // Likewise, in the same type. It is x, or shares nothing with it.
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t width = 0;
  BatchView batch;  // Only if the rotation takes its positions from it.
  NormRopeView norm_rope;
};

}  // namespace sparsemla
