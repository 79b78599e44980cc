// Checked arguments of the operations that write and read caches.
#pragma once

#include <cstdint>

#include "backends/problems/key_heads.h"
#include "backends/problems/norm_rope.h"
#include "core/batch_view.h"
#include "core/index_vector.h"
#include "core/pools.h"
#include "core/views.h"
#include "formats/cache_view.h"

namespace sparsemla {

struct AppendProblem {
  CacheView cache;
  AnyRows values;  // [rows, width], or the value's channels alone with `rope`
  AnyRows rope;    // Optional: the other channels, in the same type.
  int32_t rows = 0;
  BatchView batch;  // May be left out with `slots`.
  IndexVector slots;
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  NormRopeView norm_rope;  // If it is given, `values` and `rope` are 16-byte aligned.
  KeyHeadsView key_heads;  // If they are given, `values` are the keys: [rows, key heads, width].
  AnyRows head_values;     // [rows, key heads, value width] then.

  SPARSEMLA_PORTABLE Entry destination(int32_t row, const Token& token) const {
    if (batch.given() && token.is_padding()) return {};
    if (!slots.given()) return cache.logical_entry(token.request.index, token.position());
    return slots.high_word(row) == 0 ? cache.slot_entry(*slots.low_word(row)) : Entry{};
  }
};

struct GatherProblem {
  CacheView cache;
  const int32_t* slots = nullptr;
  int32_t rows = 0;
  Matrix<float> out;  // For a latent cache.
  KeyHeadsView key_heads;
  Cube<float> out_keys;    // With `key_heads`.
  Cube<float> out_values;  // Likewise.
};

enum TailPlane { kKeyPlane, kGatePlane };

struct PooledRequest {
  Request request;
  int32_t tail_slot = 0;
  Range fresh;  // The positions of its new tokens; none if the request is skipped.
};

// The keys, the gates and the tail have one type.
struct AppendPooledProblem {
  CacheView cache;
  AnyRows keys;             // [rows, token_width()]
  AnyRows gates;            // Optional, likewise.
  Matrix<const float> ape;  // Optional [kpool, token_width()]; only with gates.
  AnyRows tail;             // [tail_slot_count, planes(), ring, token_width()]
  int32_t rows = 0;
  int32_t kpool = 1;
  int32_t ring = 0;
  int32_t tail_slot_count = 0;
  BatchView batch;
  const int32_t* tail_slots = nullptr;
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  bool overlap = false;
  NormRopeView norm_rope;

  SPARSEMLA_PORTABLE bool gated() const { return gates.data != nullptr; }
  SPARSEMLA_PORTABLE int32_t planes() const { return gated() ? 2 : 1; }
  SPARSEMLA_PORTABLE int32_t token_width() const { return cache.layout.width() * (overlap ? 2 : 1); }

  // How many tokens before its own a pool takes, unless it is a request's first. They give their first halves.
  SPARSEMLA_PORTABLE int32_t lookback() const { return overlap ? kpool : 0; }

  // RotationView::table_row for the pool that `last` completes.
  SPARSEMLA_PORTABLE int32_t table_row(const Token& last) const {
    const RotationView& rotation = norm_rope.rotation;
    if (!rotation.given()) return -1;
    const int64_t position = rotation.positions.given() ? rotation.positions[last.row()]
                                                        : int64_t{last.position()} + batch.cache_start(last.request);
    const int64_t earlier = kpool - 1;
    return static_cast<int32_t>(clamp_to(position, earlier - 1, earlier + rotation.table_rows) - earlier);
  }

  SPARSEMLA_PORTABLE PooledRequest pooled_request(const Request& request) const {
    if (!request.valid()) return {};
    const int32_t slot = tail_slots != nullptr ? tail_slots[request.index] : request.index;
    if (slot < 0 || slot >= tail_slot_count) return {};
    return {request, slot, new_positions(request, rows)};
  }

  SPARSEMLA_PORTABLE std::byte* tail_row(const PooledRequest& pooled, TailPlane plane, int32_t position) const {
    return tail.row(pooled.tail_slot, plane, position % ring);
  }

  // A new token's key or gate is in the call's tensors, an earlier one's in the tail.
  SPARSEMLA_PORTABLE const std::byte* token_row(const PooledRequest& pooled, TailPlane plane, int32_t position) const {
    if (position < pooled.fresh.begin) return tail_row(pooled, plane, position);
    const AnyRows& source = plane == kKeyPlane ? keys : gates;
    return source.row(pooled.request.first_row + (position - pooled.request.cached));
  }
};

}  // namespace sparsemla
