// Checked arguments of the operations that write and read caches.
#pragma once

#include <cstdint>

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
  Matrix<float> out;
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
  AnyRows keys;   // [rows, width]
  AnyRows gates;  // [rows, width]
  Matrix<const float> ape;
  AnyRows tail;  // [tail_slot_count, 2, ring, width]
  int32_t rows = 0;
  int32_t kpool = 1;
  int32_t ring = 0;
  int32_t tail_slot_count = 0;
  BatchView batch;
  const int32_t* tail_slots = nullptr;
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;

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
