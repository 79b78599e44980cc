// Which head of which token each column of an MMA stands for.
//
// Keys are the MMA's rows (M), and the heads of some tokens are its columns (N). In the accumulator the four lanes of a
// quad share two keys, and each lane has a quarter of the columns. The queries are permuted in shared memory so that a
// lane's columns are consecutive heads. Most of the sum over heads then needs no shuffle.
#pragma once

#include "core/portable.h"

namespace sparsemla::gpu::index_scores::sm90 {

inline constexpr int kQuadLanes = 4;

// The column at `place` of the lanes' columns, laid end to end, in an MMA that is `columns` wide.
SPARSEMLA_PORTABLE constexpr int column_of(int place, int columns) {
  const int lane = place / (columns / kQuadLanes);
  const int lane_column = place % (columns / kQuadLanes);
  return lane_column / 2 * 8 + lane * 2 + lane_column % 2;
}

// The accumulator register that holds one of a lane's columns, for its first or second key.
SPARSEMLA_PORTABLE constexpr int register_of(int lane_column, int key) {
  return lane_column / 2 * 4 + key * 2 + lane_column % 2;
}

// A score is always (q0 + q1) + (q2 + q3), each q the sum over a quarter of the heads in order. Only the number of
// quarters that one lane holds depends on the width of the MMA, so the bits do not.
template <int kPaddedHeads, int kMmaColumns>
struct Columns {
  static constexpr int kHeads = kPaddedHeads;
  static constexpr int kCount = kMmaColumns;
  static constexpr int kTokens = kCount / kHeads;
  static constexpr int kLaneColumns = kCount / kQuadLanes;
  static constexpr int kQuarterHeads = kHeads / 4;
  // Three or six tokens do not divide among four lanes, so each lane has one quarter of every token.
  static constexpr bool kInQuarters = kTokens % 3 == 0;
  // The tokens that one lane works on, and the lanes that work on one token.
  static constexpr int kLaneTokens = kInQuarters ? kTokens : max_of(kTokens / kQuadLanes, 1);
  static constexpr int kTokenLanes = kInQuarters ? kQuadLanes : max_of(kQuadLanes / kTokens, 1);
  static constexpr int kLaneQuarters = 4 / kTokenLanes;  // Of each of a lane's tokens.

  // Where token * heads + head comes in the lanes' columns, laid end to end.
  SPARSEMLA_PORTABLE static constexpr int place_of(int flat_head) {
    if (!kInQuarters) return flat_head;
    const int head = flat_head % kHeads;
    return head / kQuarterHeads * kLaneColumns + flat_head / kHeads * kQuarterHeads + head % kQuarterHeads;
  }

  SPARSEMLA_PORTABLE static constexpr int first_token(int quad_lane) {
    return kInQuarters ? 0 : quad_lane * kLaneColumns / kHeads;
  }
};

}  // namespace sparsemla::gpu::index_scores::sm90
