// Carries an operation's arguments from the time when JAX traces it to the time when XLA runs it, as a list of
// integers that is an attribute of the custom call. A tensor becomes its type, its shape and the number of a buffer.
#pragma once

#include <xla/ffi/api/c_api.h>

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "fields.h"
#include "mask_steps.h"

namespace sparsemla::xla {

enum class Role { kOperand, kResult };

// The address that stands for a buffer of the custom call during tracing. It passes every check of alignment.
void* stand_in(Role role, size_t index);

class Encoder {
 public:
  explicit Encoder(python::MaskSteps& steps) : steps_(steps) {}

  const std::vector<int64_t>& words() const { return words_; }

  void write(Tensor& tensor);
  void write(Mask& mask);

  template <class T>
  void write(std::optional<T>& value) {
    words_.push_back(value.has_value() ? 1 : 0);
    if (value.has_value()) write(*value);
  }

  template <class T>
  void write(T& value) {
    if constexpr (python::HasFields<T>) {
      std::apply([this](auto&... field) { (this->write(field), ...); }, python::fields(value));
    } else if constexpr (std::is_same_v<T, float>) {
      words_.push_back(std::bit_cast<int32_t>(value));
    } else {
      words_.push_back(static_cast<int64_t>(value));
    }
  }

 private:
  python::MaskSteps& steps_;
  std::vector<int64_t> words_;
};

// Throws std::invalid_argument if the words do not fit the frame.
class Decoder {
 public:
  Decoder(const XLA_FFI_CallFrame& frame, Device device);

  void read(Tensor& tensor);
  void read(Mask& mask);
  void expect_end() const;

  template <class T>
  void read(std::optional<T>& value) {
    if (next() != 0) read(value.emplace());
  }

  template <class T>
  void read(T& value) {
    if constexpr (python::HasFields<T>) {
      std::apply([this](auto&... field) { (this->read(field), ...); }, python::fields(value));
    } else if constexpr (std::is_same_v<T, float>) {
      value = std::bit_cast<float>(static_cast<int32_t>(next()));
    } else {
      value = static_cast<T>(next());
    }
  }

 private:
  int64_t next();

  const XLA_FFI_CallFrame& frame_;
  Device device_;
  std::span<const int64_t> words_;
};

}  // namespace sparsemla::xla
