// Addresses in a checked cache. Every page id and slot passes through here, so a wrong one ends as "no entry".
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "core/numbers.h"
#include "formats/layout.h"

namespace sparsemla {

struct Entry {
  int32_t page = -1;
  int32_t row = 0;

  SPARSEMLA_PORTABLE bool valid() const { return page >= 0; }
};

// Slots and logical indices both fit in an int32. The strides count bytes, except the page table's.
struct CacheView {
  Layout layout;
  std::byte* data = nullptr;
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  std::byte* scales = nullptr;  // Those of page 0, row 0, wherever the format keeps them.
  int64_t scale_page_stride = 0;
  int64_t scale_row_stride = 0;
  float whole_cache_scale = 1.0F;
  int32_t pages = 0;
  Divisor page_size;
  const int32_t* page_table = nullptr;
  int64_t table_stride = 0;
  int32_t table_width = 0;

  SPARSEMLA_PORTABLE int32_t capacity() const { return table_width * page_size.value(); }
  SPARSEMLA_PORTABLE int32_t slots() const { return pages * page_size.value(); }

  SPARSEMLA_PORTABLE bool has_page(int32_t page) const {
    return static_cast<uint32_t>(page) < static_cast<uint32_t>(pages);
  }

  // The page in a column of the table, or -1.
  SPARSEMLA_PORTABLE int32_t page_at(int32_t request, int32_t column) const {
    const int32_t page = page_table[request * table_stride + column];
    return has_page(page) ? page : -1;
  }

  SPARSEMLA_PORTABLE Entry logical_entry(int32_t request, int32_t index) const {
    if (index < 0 || index >= capacity()) return {};
    return {page_at(request, page_size.quotient(index)), page_size.remainder(index)};
  }

  SPARSEMLA_PORTABLE Entry slot_entry(int32_t slot) const {
    if (slot < 0 || slot >= slots()) return {};
    return {page_size.quotient(slot), page_size.remainder(slot)};
  }

  SPARSEMLA_PORTABLE int32_t slot_of(Entry entry) const {
    return entry.valid() ? entry.page * page_size.value() + entry.row : -1;
  }

  SPARSEMLA_PORTABLE std::byte* row(Entry entry) const {
    return data + entry.page * page_stride + entry.row * row_stride;
  }

  SPARSEMLA_PORTABLE std::byte* row_scales(Entry entry) const {
    return scales + entry.page * scale_page_stride + entry.row * scale_row_stride;
  }

  SPARSEMLA_PORTABLE float group_scale(Entry entry, int32_t group) const {
    switch (layout.scales.type) {
      case ScaleType::kFloat32: return reinterpret_cast<const float*>(row_scales(entry))[group];
      case ScaleType::kE8m0: return e8m0_to_float(static_cast<uint8_t>(row_scales(entry)[group]));
#ifndef __CUDA_ARCH__  // No kernel takes a format with such scales, so none pays for the case.
      case ScaleType::kE4m3: return e4m3_to_float(static_cast<uint8_t>(row_scales(entry)[group]));
#endif
      default: return whole_cache_scale;
    }
  }

  // Whether every row may be moved 16 bytes at a time.
  SPARSEMLA_PORTABLE bool rows_aligned() const {
    return ((reinterpret_cast<uintptr_t>(data) | page_stride | row_stride) & 15) == 0;
  }
};

}  // namespace sparsemla
