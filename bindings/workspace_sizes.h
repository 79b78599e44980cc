// Remembers the workspace sizes of recent calls. Asking for one repeats all of a call's checks and planning.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>

#include "fields.h"
#include "mask_steps.h"
#include "sparsemla/sample.h"

namespace sparsemla::python {

// A hash of everything in a call's arguments but addresses and seeds.
class Fingerprint {
 public:
  explicit Fingerprint(MaskSteps& steps) : steps_(steps) {}

  uint64_t value() const { return value_; }

  void add(Tensor& tensor) {
    if (!tensor.given()) return mix(0);
    mix(1 + tensor.rank + (static_cast<uint64_t>(tensor.dtype) << 8) +
        (static_cast<uint64_t>(tensor.device.kind) << 16) + (static_cast<uint64_t>(tensor.device.index) << 24));
    for (int axis = 0; axis < tensor.rank; ++axis) mix(tensor.shape[axis]);
  }

  void add(Mask& /*mask*/) {
    mix(steps_.size());
    for (MaskStep& step : steps_) add(step);
  }

  void add(Seed& seed) { add(seed.values); }
  void add(PerRow<uint64_t>& offset) { add(offset.values); }

  template <class T>
  void add(std::optional<T>& value) {
    mix(value.has_value() ? 1 : 0);
    if (value.has_value()) add(*value);
  }

  template <class T>
  void add(T& value) {
    if constexpr (HasFields<T>) {
      std::apply([this](auto&... field) { (this->add(field), ...); }, fields(value));
    } else if constexpr (std::is_same_v<T, float>) {
      mix(std::bit_cast<uint32_t>(value));
    } else {
      mix(static_cast<uint64_t>(value));
    }
  }

 private:
  void mix(uint64_t word) {
    value_ = (value_ ^ word) * 0x9E3779B97F4A7C15;
    value_ ^= value_ >> 32;
  }

  MaskSteps& steps_;
  uint64_t value_ = 1;
};

// Calls `measure`, which checks the arguments and sets `bytes`, unless such arguments have passed recently. For a call
// that is about to run, which checks the arguments and the workspace again. Needs the GIL.
template <class Args, class Measure>
Status recall_workspace_size(Args& args, MaskSteps& steps, Backend backend, size_t& bytes, const Measure& measure) {
  struct Entry {
    uint64_t fingerprint;
    size_t bytes;
  };
  static std::array<Entry, 64> recent{};

  Fingerprint fingerprint(steps);
  fingerprint.add(backend);
  fingerprint.add(args);
  Entry& entry = recent[fingerprint.value() % recent.size()];
  if (entry.fingerprint != fingerprint.value()) {
    if (Status status = measure(); !status.ok()) return status;
    entry = {fingerprint.value(), bytes};
  }
  bytes = entry.bytes;
  return {};
}

}  // namespace sparsemla::python
