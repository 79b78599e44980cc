#include "case.h"

#include <sstream>
#include <stdexcept>

#include "fake_runtime.h"

namespace sparsemla::test {

Case::Case(const std::string& line) {
  std::istringstream words(line);
  std::string word;
  words >> word >> operation_;
  device_ = find_gpu(word);
  while (words >> word) {
    const size_t equals = word.find('=');
    options_[word.substr(0, equals)] = {equals == std::string::npos ? "" : word.substr(equals + 1)};
  }
  if (has("sm80")) backend_ = Backend::kSm80;
  if (has("sm90")) backend_ = Backend::kSm90;
}

bool Case::has(const std::string& name) {
  const auto option = options_.find(name);
  if (option == options_.end()) return false;
  option->second.read = true;
  return true;
}

std::string Case::text(const std::string& name, const std::string& otherwise) {
  return has(name) ? options_[name].value : otherwise;
}

int Case::number(const std::string& name, int otherwise) {
  return has(name) ? std::stoi(options_[name].value) : otherwise;
}

DType Case::dtype(const std::string& name, const std::string& otherwise) {
  const std::string type = text(name, otherwise);
  if (type == "bf16") return DType::kBFloat16;
  if (type == "fp16") return DType::kFloat16;
  if (type == "f32") return DType::kFloat32;
  if (type == "int32") return DType::kInt32;
  if (type == "int64") return DType::kInt64;
  throw std::invalid_argument("there is no type named " + type);
}

void Case::check_all_read() const {
  for (const auto& [name, option] : options_) {
    if (!option.read) throw std::invalid_argument(operation_ + " does not use the option " + name);
  }
}

Tensor Case::tensor(DType dtype, std::initializer_list<int64_t> shape) {
  return Tensor::contiguous(allocate(), dtype, shape, device_);
}

// Further apart than any tensor is long.
void* Case::allocate() { return reinterpret_cast<void*>(++allocations_ << 44); }

}  // namespace sparsemla::test
