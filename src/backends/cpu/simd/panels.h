// How a token's queries are laid out for products: heads run across the lanes, so keys need no transposing.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/limits.h"
#include "core/portable.h"

namespace sparsemla::cpu {

inline constexpr int kPanelHeads = 16;  // The lanes of the widest target.
inline constexpr int kKeyStrip = 12;    // Products take keys this many at a time.

constexpr int pad_heads(int heads) { return round_up(heads, kPanelHeads); }

// [panel][depth][kPanelHeads] words. A word is an f32, or two bf16 where the target multiplies pairs.
struct QueryPanels {
  float* words = nullptr;
  int heads = 0;
  int depth = 0;

  int padded_heads() const { return pad_heads(heads); }

  float* at(int head, int word) const {
    return words + (int64_t{head / kPanelHeads} * depth + word) * kPanelHeads + head % kPanelHeads;
  }

  // decode(head, buffer) gives the `depth` words of each head. Padding heads become zero.
  template <class Decode>
  void fill(float* buffer, const Decode& decode) const {
    for (int head = 0; head < padded_heads(); ++head) {
      if (head < heads) decode(head, buffer);
      if (head == heads) std::fill_n(buffer, depth, 0.0F);
      float* column = at(head, 0);
      for (int64_t word = 0; word < depth; ++word) column[word * kPanelHeads] = buffer[word];
    }
  }
};

}  // namespace sparsemla::cpu
