#include "xla/encoding.h"

#include <algorithm>
#include <stdexcept>

namespace sparsemla::xla {
namespace {

constexpr uintptr_t kStandInStep = 256;

void expect(bool condition) {
  if (!condition) throw std::invalid_argument("the custom call was not made by this version of sparsemla");
}

}  // namespace

// Operands have the even numbers and results the odd ones.
void* stand_in(Role role, size_t index) {
  const uintptr_t number = 2 * index + (role == Role::kResult ? 1 : 0);
  return reinterpret_cast<void*>((number + 1) * kStandInStep);
}

void Encoder::write(Tensor& tensor) {
  write(tensor.rank);
  if (!tensor.given()) return;
  words_.push_back(static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) / kStandInStep) - 1);
  write(tensor.dtype);
  for (int axis = tensor.rank - 1; axis >= 0; --axis) write(tensor.shape[axis]);
}

void Encoder::write(Mask& /*mask*/) {
  words_.push_back(std::ssize(steps_));
  for (python::MaskStep& step : steps_) write(step);
}

Decoder::Decoder(const XLA_FFI_CallFrame& frame, Device device) : frame_(frame), device_(device) {
  expect(frame.attrs.size == 1 && frame.attrs.types[0] == XLA_FFI_AttrType_ARRAY && frame.rets.size > 0);
  const auto& array = *static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[0]);
  expect(array.dtype == XLA_FFI_DataType_S64);
  words_ = {static_cast<const int64_t*>(array.data), array.size};
}

void Decoder::read(Tensor& tensor) {
  read(tensor.rank);
  if (!tensor.given()) return;
  const int64_t number = next();
  const auto buffers =
      number % 2 == 0 ? std::span(frame_.args.args, frame_.args.size) : std::span(frame_.rets.rets, frame_.rets.size);
  expect(tensor.rank <= Tensor::kMaxRank && number >= 0 && number / 2 < std::ssize(buffers));
  tensor.data = static_cast<const XLA_FFI_Buffer*>(buffers[number / 2])->data;
  tensor.device = device_;
  read(tensor.dtype);
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    read(tensor.shape[axis]);
    tensor.strides[axis] = stride;
    stride *= std::max<int64_t>(tensor.shape[axis], 1);
  }
}

void Decoder::read(Mask& mask) {
  python::MaskSteps steps;
  for (int64_t left = next(); left > 0; --left) read(steps.emplace_back());
  mask = python::build_mask(steps);
}

void Decoder::expect_end() const { expect(words_.empty()); }

int64_t Decoder::next() {
  expect(!words_.empty());
  const int64_t word = words_.front();
  words_ = words_.subspan(1);
  return word;
}

}  // namespace sparsemla::xla
