// The drafts that `verify` checks. Every row draws a token by itself; a request's path then follows the children that
// were fed those tokens.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "core/views.h"

namespace sparsemla {

inline constexpr int32_t kNoToken = -1;

// In [0, 1], whatever an entry of the draft probabilities holds.
SPARSEMLA_PORTABLE float as_probability(float entry) { return fminf(fmaxf(entry, 0.0F), 1.0F); }

// Where a row stands. In `sample` each row is a request of its own.
struct RowPlace {
  int32_t request = -1;  // Negative for a row of no request.
  int32_t first_row = 0;
  int32_t end_row = 0;
  int32_t depth = 0;  // The number of drafts on the path to the row, its own included.
};

struct DraftsView {
  const int32_t* row_offsets = nullptr;  // Null in `sample`.
  const int32_t* tokens = nullptr;
  const int32_t* parents = nullptr;
  Matrix<const float> probs;
  int32_t rows = 0;
  int32_t requests = 0;
  int32_t* out_tokens = nullptr;
  int32_t* out_lengths = nullptr;
  int32_t* out_rows = nullptr;
  uint8_t* out_valid = nullptr;

  SPARSEMLA_PORTABLE bool given() const { return row_offsets != nullptr; }

  // An earlier row of the request, or -1 for a root.
  SPARSEMLA_PORTABLE int32_t parent_of(int32_t row, const RowPlace& place) const {
    const int32_t own = row - place.first_row;
    const int32_t parent = parents != nullptr ? parents[row] : own - 1;
    return parent >= 0 && parent < own ? place.first_row + parent : -1;
  }

  // The first child of `row` that comes after the row `after`, or the request's end.
  SPARSEMLA_PORTABLE int32_t next_child(int32_t row, int32_t after, const RowPlace& place) const {
    int32_t child = after + 1;
    SPARSEMLA_KEEP_LOOP
    while (child < place.end_row && parent_of(child, place) != row) ++child;
    return child;
  }

  SPARSEMLA_PORTABLE RowPlace place_of(int32_t row) const {
    if (!given()) return {row, row, row + 1, 0};
    RowPlace place = request_of(row);
    if (place.request < 0) return place;
    SPARSEMLA_KEEP_LOOP
    for (int32_t at = parent_of(row, place); at >= 0; at = parent_of(at, place)) ++place.depth;
    return place;
  }

  // Writes entry `index` of every result that has one, so no two calls write the same, even if requests overlap.
  // `drawn` has each row's token, or kNoToken.
  SPARSEMLA_PORTABLE void write_results(int32_t index, const int32_t* drawn) const {
    if (index < rows) {
      const RowPlace place = request_of(index);
      const int32_t wanted = index - place.first_row;
      const PathEnd end = follow(place, drawn, wanted);
      const bool on_path = end.token != kNoToken && end.accepted == wanted;
      out_tokens[index] = on_path ? end.token : kNoToken;
      out_rows[index] = on_path ? end.row : -1;
    }
    if (index < requests) {
      const PathEnd end = follow(rows_of(index), drawn, rows);
      out_lengths[index] = end.accepted + (end.token != kNoToken ? 1 : 0);
      out_valid[index] = end.token != kNoToken ? 1 : 0;
    }
  }

 private:
  struct PathEnd {
    int32_t row;
    int32_t token;
    int32_t accepted;
  };

  SPARSEMLA_PORTABLE RowPlace rows_of(int32_t request) const {
    const int32_t first = clamp_to(row_offsets[request], 0, rows);
    return {request, first, clamp_to(row_offsets[request + 1], first, rows), 0};
  }

  SPARSEMLA_PORTABLE RowPlace request_of(int32_t row) const {
    int32_t low = 0;
    int32_t high = requests;
    // Requests mostly have equally many rows, and then the first probe finds the right one.
    int32_t probe = row / max_of(rows / max_of(requests, 1), 1);
    if (probe >= requests) probe = requests / 2;
    SPARSEMLA_KEEP_LOOP
    for (; low < high; probe = (low + high) / 2) {
      const RowPlace place = rows_of(probe);
      if (row < place.first_row) {
        high = probe;
      } else if (row >= place.end_row) {
        low = probe + 1;
      } else {
        return place;
      }
    }
    return {};
  }

  // Accepts at most `most` drafts. Children come after their parents, so one sweep finds the path.
  SPARSEMLA_PORTABLE PathEnd follow(const RowPlace& place, const int32_t* drawn, int32_t most) const {
    if (place.first_row == place.end_row) return {-1, kNoToken, 0};
    PathEnd end{place.first_row, drawn[place.first_row], 0};
    SPARSEMLA_KEEP_LOOP
    for (int32_t row = end.row + 1; row < place.end_row && end.accepted < most && end.token != kNoToken; ++row) {
      if (parent_of(row, place) == end.row && tokens[row] == end.token) end = {row, drawn[row], end.accepted + 1};
    }
    return end;
  }
};

}  // namespace sparsemla
