// Checked arguments of the operations that write and read caches.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/views.h"
#include "formats/cache_view.h"

namespace sparsemla {

struct AppendProblem {
  CacheView cache;
  AnyRows values;  // [rows, width]
  int32_t rows = 0;
  BatchView batch;  // May be left out with `slots`.
  const int32_t* slots = nullptr;
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;

  SPARSEMLA_PORTABLE Entry destination(int32_t row) const {
    if (!batch.given()) return cache.slot_entry(slots[row]);
    const Token token = batch.token(row);
    if (token.is_padding()) return {};
    return slots != nullptr ? cache.slot_entry(slots[row]) : cache.logical_entry(token.request.index, token.position());
  }
};

struct GatherProblem {
  CacheView cache;
  const int32_t* slots = nullptr;
  int32_t rows = 0;
  Matrix<float> out;
};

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
};

}  // namespace sparsemla
