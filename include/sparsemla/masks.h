#pragma once

#include <array>
#include <cstdint>

#include "sparsemla/tensor.h"

namespace sparsemla {

// Which keys a query sees, and what is added to their logits. Build one from the functions in `masks` with & and |.
// A combination that is not allowed is reported by the call that takes it.
class Mask {
 public:
  static constexpr int kMaxParts = 8;

  friend Mask operator&(const Mask& a, const Mask& b);
  friend Mask operator|(const Mask& a, const Mask& b);

  // False for a default-constructed mask, which stands for the operation's default.
  bool given() const { return term_count_ > 0; }

 private:
  friend struct MaskAccess;

  static constexpr int kMaxTerms = 18;  // The most that kMaxParts parts multiply out to.

  struct Part {
    int kind = 0;
    int64_t size = 0;
    Tensor tensor;
  };

  std::array<Part, kMaxParts> parts_{};
  std::array<uint8_t, kMaxTerms> terms_{};  // A key is visible if all parts of any one term show it.
  int part_count_ = 0;
  int term_count_ = 0;
  const char* error_ = nullptr;
};

namespace masks {

Mask full();
Mask causal();
Mask sliding_window(int64_t window, bool causal = true);
Mask chunked(int64_t chunk);
Mask padding(const Tensor& lengths);      // int32 [requests]
Mask tree(const Tensor& parents);         // int32 [T]
Mask bias(const Tensor& table);           // f32, bf16 or fp16 [T, H or 1, keys]
Mask relative_bias(const Tensor& table);  // f32, bf16 or fp16 [T, H or 1, distances]

}  // namespace masks
}  // namespace sparsemla
