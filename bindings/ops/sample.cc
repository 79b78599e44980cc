#include <algorithm>
#include <limits>
#include <vector>

#include "operation.h"

namespace sparsemla::python {
namespace {

bool is_tensor(const Argument& argument) {
  PyObject* const value = argument.value.ptr();
  if (PyFloat_Check(value) || PyLong_Check(value)) return false;
  if (Framework::of(value) != nullptr) return true;
  if (!argument.is_number()) argument.raise_wrong_class("a number or a tensor");
  return false;
}

PerRow<int32_t> to_counts(Call& call, const Argument& argument) {
  if (argument.is_none()) return {};
  if (is_tensor(argument)) return {.values = call.indices(argument, /*contiguous=*/true)};
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  return {static_cast<int32_t>(std::clamp<int64_t>(argument.saturated_integer(), 0, kMost))};
}

PerRow<float> to_reals(Call& call, const Argument& argument) {
  if (!is_tensor(argument)) return {argument.real()};
  const View view = call.view(argument);
  if (!view.is("float32") && !view.is("float64") && !view.is("bfloat16") && !view.is("float16")) {
    raise_wrong_dtype(argument, "float32, float64, bfloat16 or float16");
  }
  return {.values = call.contiguous_as(view, DType::kFloat32)};
}

PerRow<uint64_t> to_words(Call& call, const Argument& argument) {
  if (!is_tensor(argument)) return {argument.bits()};
  View view = call.view(argument);
  if (view.is("uint64")) {  // The C++ API takes the same bits as int64.
    view.type = &element_type(DType::kInt64);
    view.tensor.dtype = DType::kInt64;
  }
  if (!view.is("int64") && !view.is("int32") && !view.is("uint32")) {
    raise_wrong_dtype(argument, "int64, uint64, int32 or uint32");
  }
  return {.values = call.contiguous_as(view, DType::kInt64)};
}

SampleRule to_rule(const Argument& rule) {
  using enum SampleRule;
  return rule.choice<SampleRule>({{"min_p_first", kMinPFirst}, {"top_p_first", kTopPFirst}, {"joint", kJoint}});
}

Seed to_seed(Call& call, const Argument& seed) {
  if (seed.is_none()) return call.random_seed();
  const PerRow<uint64_t> words = to_words(call, seed);
  return {words.value, words.values};
}

SampleArgs read_arguments(Call& call, handle logits, handle top_k, handle temperature, handle top_p, handle min_p,
                          handle rule, handle seed, handle offset, handle out) {
  auto args = EVERY_FIELD(SampleArgs, {.logits = call.input(ARG(logits), kAnyFloat),
                                       .top_k = to_counts(call, ARG(top_k)),
                                       .temperature = to_reals(call, ARG(temperature)),
                                       .top_p = to_reals(call, ARG(top_p)),
                                       .min_p = to_reals(call, ARG(min_p)),
                                       .rule = to_rule(ARG(rule)),
                                       .seed = to_seed(call, ARG(seed)),
                                       .offset = to_words(call, ARG(offset)),
                                       .out_tokens = {},
                                       .out_valid = {}});
  const std::vector<int64_t> rows = leading_shape(logits, args.logits);
  call.expect_outputs(out, 2);
  args.out_tokens = call.output("tokens", rows, DType::kInt32, {.types = "int32", .contiguous = true});
  args.out_valid = call.output("valid", rows, DType::kBool, {.types = "bool", .contiguous = true});
  return args;
}

const Operation<SampleArgs, sample> kOperation("sample", read_arguments);

}  // namespace
}  // namespace sparsemla::python
