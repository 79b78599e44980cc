// One argument of an operation, with the names that an error about it needs, and its conversion to a scalar.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "sparsemla/status.h"

namespace sparsemla::python {

namespace nb = nanobind;

// Raises the Python exception that stands for a failed status.
void raise_if_failed(const Status& status);

struct Argument {
  nb::handle value;
  const char* operation;
  const char* name;
  const char* owner = nullptr;  // The argument that this is a member of, if any.

  bool is_none() const { return value.is_none(); }
  bool is_number() const;

  [[noreturn]] void raise_value_error(const std::string& complaint) const;
  [[noreturn]] void raise_type_error(const std::string& complaint) const;
  [[noreturn]] void raise_wrong_class(const char* expected) const;

  bool flag() const;
  float real() const;
  std::string_view text() const;
  int64_t saturated_integer() const;
  uint64_t bits() const;  // Of a signed or unsigned 64-bit integer.
  int integer(int least, int most = std::numeric_limits<int>::max()) const;

  template <class Enum>
  Enum choice(std::initializer_list<std::pair<std::string_view, Enum>> options) const {
    return choice<Enum>(std::span(options));
  }

  template <class Enum>
  Enum choice(std::span<const std::pair<std::string_view, Enum>> options) const {
    const std::string_view given = text();
    for (const auto& [label, option] : options) {
      if (label == given) return option;
    }
    std::string labels;
    for (const auto& option : options) labels.append(labels.empty() ? "'" : ", '").append(option.first).append("'");
    raise_out_of_range("one of " + labels);
  }

 private:
  std::string message(const std::string& complaint) const;
  nb::object index() const;
  [[noreturn]] void raise_out_of_range(const std::string& expected) const;
};

}  // namespace sparsemla::python
