// A call as a line of text: the GPU, the operation, then options, which are flags or `name=value`.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "sparsemla/execution.h"

namespace sparsemla::test {

// Throws std::invalid_argument for text that it does not understand.
class Case {
 public:
  explicit Case(const std::string& line);

  Device device() const { return device_; }
  Backend backend() const { return backend_; }
  const std::string& operation() const { return operation_; }

  bool has(const std::string& name);
  std::string text(const std::string& name, const std::string& otherwise);
  int number(const std::string& name, int otherwise);
  DType dtype(const std::string& name, const std::string& otherwise);

  // So that a misspelt option does not pass for a default.
  void check_all_read() const;

  // At an address of its own, with no memory behind it.
  Tensor tensor(DType dtype, std::initializer_list<int64_t> shape);
  void* allocate();

 private:
  struct Option {
    std::string value;
    bool read = false;
  };

  Device device_;
  Backend backend_ = Backend::kAuto;
  std::string operation_;
  std::map<std::string, Option> options_;
  uintptr_t allocations_ = 0;
};

}  // namespace sparsemla::test
