// Which head of which token each column of a product stands for.
//
// Keys are the product's rows. The four lanes of a quad share two keys, and each gets a quarter of the columns. The
// queries are laid out so that a lane's columns are consecutive heads: most of the sum over heads then needs no
// shuffle.
#pragma once

#include "core/portable.h"

namespace sparsemla::gpu::sm90::scores {

inline constexpr int kQuadLanes = 4;

// The column for the head at `place` = token * heads + head, in a product `columns` wide.
SPARSEMLA_PORTABLE constexpr int column_of(int place, int columns) {
  const int lane = place / (columns / kQuadLanes);
  const int slot = place % (columns / kQuadLanes);
  return slot / 2 * 8 + lane * 2 + slot % 2;
}

// The accumulator register that holds a lane's column number `slot` for its first or second key.
SPARSEMLA_PORTABLE constexpr int register_of(int slot, int key) { return slot / 2 * 4 + key * 2 + slot % 2; }

// A score is always (q0 + q1) + (q2 + q3), each q the sum over a quarter of the heads in order. Only the number of
// quarters that one lane holds depends on the width of the product, so the bits do not.
template <int kPaddedHeads, int kProductColumns>
struct Columns {
  static constexpr int kHeads = kPaddedHeads;
  static constexpr int kCount = kProductColumns;
  static constexpr int kTokens = kCount / kHeads;
  static constexpr int kSlots = kCount / kQuadLanes;
  static constexpr int kQuarterHeads = kHeads / 4;
  static constexpr int kLaneTokens = max_of(kTokens / kQuadLanes, 1);  // Tokens that one lane works on.
  static constexpr int kTokenLanes = max_of(kQuadLanes / kTokens, 1);  // Lanes that work on one token.
  static constexpr int kLaneQuarters = 4 / kTokenLanes;                // Of each of a lane's tokens.

  SPARSEMLA_PORTABLE static constexpr int first_token(int quad_lane) { return quad_lane * kSlots / kHeads; }
};

}  // namespace sparsemla::gpu::sm90::scores
