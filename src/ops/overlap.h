// Finds arguments that share bytes. The test is exact, so views that interleave in one buffer pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/numbers.h"
#include "ops/message.h"
#include "sparsemla/tensor.h"

namespace sparsemla::ops {

// The bytes of a strided array. It refers to the shape and the strides, which must outlive it.
struct Footprint {
  static Footprint of(const Tensor& tensor) {
    const auto rank = static_cast<size_t>(tensor.rank);
    const int bytes = size_of(tensor.dtype);
    return {tensor.data, {tensor.shape.data(), rank}, {tensor.strides.data(), rank}, bytes, bytes};
  }

  const void* data;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;  // Of any sign, in units of `stride_bytes`.
  int64_t stride_bytes;
  int64_t element_bytes;
};

// Both say yes to a layout so irregular that a million steps of search leave the question open.
bool overlap(const Footprint& a, const Footprint& b);
bool overlaps_itself(const Footprint& footprint);

// Whether two tensors are the same view of the same memory.
bool same_elements(const Tensor& a, const Tensor& b);

// The arguments of one call.
class OverlapCheck {
 public:
  static constexpr size_t kCapacity = 48;

  // Not defaulted, since value initialisation would then clear all entries.
  OverlapCheck() {}

  // Returns false if there is no room.
  bool add(const Name& name, const Footprint& footprint, bool written) {
    if (count_ == kCapacity) return false;
    std::construct_at(&entries_[count_++], name, footprint, written);
    return true;
  }

  // Has no effect unless Footprint::of this very object was added.
  void mark_written(const Tensor& tensor);

  // Names the first written argument that overlaps itself or another. Allocates only if there is one.
  std::optional<std::string> complaint() const;

 private:
  struct Entry {
    Entry(const Name& name, const Footprint& footprint, bool written)
        : name(name), footprint(footprint), written(written) {}

    Name name;
    Footprint footprint;
    bool written;
  };

  union {
    Entry entries_[kCapacity];
  };
  size_t count_ = 0;
};

}  // namespace sparsemla::ops
