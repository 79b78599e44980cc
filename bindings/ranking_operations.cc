// top_k and sample, which work on the last axis of a tensor of any rank.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "call.h"
#include "core/limits.h"
#include "definitions.h"

namespace sparsemla::python {
namespace {

using nb::handle;

constexpr Needs kRanked{"float32, bfloat16, float16, int32 or int64"};

// All axes but the last. At the highest rank `tensor` may have had some folded, so the object is asked.
std::vector<int64_t> leading_shape(handle object, const Tensor& tensor) {
  auto shape = tensor.rank < Tensor::kMaxRank ? std::vector(tensor.shape.begin(), tensor.shape.begin() + tensor.rank)
                                              : nb::cast<std::vector<int64_t>>(object.attr("shape"));
  if (!shape.empty()) shape.pop_back();
  return shape;
}

nb::object call_top_k(handle x, handle k, handle row_k, handle starts, handle ends, handle largest, handle order,
                      handle out, handle backend, handle workspace) {
  Call call("top_k", backend, workspace);
  TopKArgs args{.x = call.input(ARG(x), kRanked),
                .k = ARG(k).integer(0, kMaxColumns),
                .row_k = call.optional_indices(ARG(row_k), /*contiguous=*/true),
                .starts = call.optional_indices(ARG(starts), /*contiguous=*/true),
                .ends = call.optional_indices(ARG(ends), /*contiguous=*/true),
                .largest = ARG(largest).flag(),
                .order = ARG(order).choice<TopKOrder>({{"value", TopKOrder::kValue}, {"index", TopKOrder::kIndex}})};
  std::vector<int64_t> shape = leading_shape(x, args.x);
  shape.push_back(args.k);
  call.expect_outputs(out, 2);
  args.out_values = call.output("values", shape, args.x.dtype, kRanked);
  args.out_indices = call.output("indices", shape, DType::kInt32, {"int32 or int64"});
  return call.run(top_k, args);
}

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
  return {.values = call.contiguous_as(argument, view, DType::kFloat32)};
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
  return {.values = call.contiguous_as(argument, view, DType::kInt64)};
}

SampleRule to_rule(const Argument& rule) {
  using enum SampleRule;
  return rule.choice<SampleRule>({{"min_p_first", kMinPFirst}, {"top_p_first", kTopPFirst}, {"joint", kJoint}});
}

nb::object call_sample(handle logits, handle top_k, handle temperature, handle top_p, handle min_p, handle rule,
                       handle seed, handle offset, handle out, handle backend, handle workspace) {
  Call call("sample", backend, workspace);
  SampleArgs args{.logits = call.input(ARG(logits), kAnyFloat),
                  .top_k = to_counts(call, ARG(top_k)),
                  .temperature = to_reals(call, ARG(temperature)),
                  .top_p = to_reals(call, ARG(top_p)),
                  .min_p = to_reals(call, ARG(min_p)),
                  .rule = to_rule(ARG(rule)),
                  .offset = to_words(call, ARG(offset))};
  const std::vector<int64_t> rows = leading_shape(logits, args.logits);
  call.expect_outputs(out, 2);
  args.out_tokens = call.output("tokens", rows, DType::kInt32, {.types = "int32", .contiguous = true});
  args.out_valid = call.output("valid", rows, DType::kBool, {.types = "bool", .contiguous = true});
  PerRow<uint64_t> words;
  if (!seed.is_none()) {
    words = to_words(call, ARG(seed));
  } else if (!call.only_measures()) {
    words = call.random_seed();
  }
  args.seed = {words.value, words.values};
  return call.run(sample, args);
}

}  // namespace

void define_ranking_operations(nb::module_& module) {
  define_operation(module, "top_k", call_top_k);
  define_operation(module, "sample", call_sample);
}

}  // namespace sparsemla::python
