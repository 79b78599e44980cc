#include "structures.h"

#include <nanobind/stl/string_view.h>

#include <string>

#include "slot_reader.h"

namespace sparsemla::python {
namespace {

nb::handle batch_class;
nb::handle cache_class;
nb::handle keys_class;
nb::handle mask_class;
nb::handle selection_class;

// A macro, so that nanobind sees a literal and interns it once.
#define MEMBER(owner, name) call.member(owner, nb::getattr((owner).value, name), name)

// The same for a `batch`, `cache` or `keys`, with a reader for each place of use.
#define SLOT(owner, name)                                        \
  [&] {                                                          \
    static const SlotReader reader(owner##_class, name);         \
    return call.member(owner, reader.read((owner).value), name); \
  }()

// A cache is never copied: a layout that does not suit is an error.
View view_in_place(Call& call, const Argument& argument, Access access) {
  const View view = access == Access::kWrite ? call.view_to_write(argument) : call.view(argument);
  if (!view.strides_known) argument.raise_value_error("has strides that are not multiples of its element size");
  return view;
}

Tensor cache_data(Call& call, const Argument& data, Format format, Access access) {
  const View view = view_in_place(call, data, access);
  // Another 8-bit float is mere bytes to a packed format, but would be misread as the values of an fp8 cache.
  const bool bytes = view.element_bytes == 1 && (view.type != nullptr || format != Format::kFp8);
  if (!view.has_dtype() && !bytes)
    raise_wrong_dtype(data, "bfloat16, float16, float8_e4m3fn or uint8, as its format is");
  Tensor tensor = view.tensor;
  if (!view.has_dtype()) tensor.dtype = DType::kUInt8;
  return tensor;
}

MaskStep mask_step(Call& call, const Argument& mask) {
  using enum MaskStep::Kind;
  const std::string_view kind = MEMBER(mask, "_kind").text();
  if (kind == "both") return {kBoth};
  if (kind == "either") return {kEither};
  if (kind == "full") return {kFull};
  if (kind == "causal") return {kCausal};
  if (kind == "sliding_window") return {kWindow, MEMBER(mask, "w").saturated_integer(), MEMBER(mask, "causal").flag()};
  if (kind == "chunked") return {kChunked, MEMBER(mask, "w").saturated_integer()};
  if (kind == "padding") return {.kind = kPadding, .tensor = call.indices(MEMBER(mask, "lengths"))};
  if (kind == "tree") return {.kind = kTree, .tensor = call.indices(MEMBER(mask, "parents"))};
  if (kind == "bias") return {.kind = kBias, .tensor = call.input(MEMBER(mask, "t"), kAnyFloat)};
  if (kind == "relative_bias") return {.kind = kRelativeBias, .tensor = call.input(MEMBER(mask, "t"), kAnyFloat)};
  mask.raise_wrong_class("built from sparsemla.masks");
}

void add_mask_steps(Call& call, const Argument& mask, int depth, MaskSteps& steps) {
  if (!nb::isinstance(mask.value, mask_class)) mask.raise_wrong_class("built from sparsemla.masks");
  if (depth >= Mask::kMaxParts) mask.raise_value_error("has more than " + std::to_string(Mask::kMaxParts) + " parts");
  const MaskStep::Kind kind = steps.emplace_back(mask_step(call, mask)).kind;
  if (kind != MaskStep::Kind::kBoth && kind != MaskStep::Kind::kEither) return;
  add_mask_steps(call, call.arg(MEMBER(mask, "left").value, mask.name), depth + 1, steps);
  add_mask_steps(call, call.arg(MEMBER(mask, "right").value, mask.name), depth + 1, steps);
}

}  // namespace

void set_structure_classes(nb::handle batch, nb::handle cache, nb::handle keys, nb::handle mask, nb::handle selection) {
  batch_class = batch.inc_ref();
  cache_class = cache.inc_ref();
  keys_class = keys.inc_ref();
  mask_class = mask.inc_ref();
  selection_class = selection.inc_ref();
}

Batch to_batch(Call& call, const Argument& batch) {
  if (!nb::isinstance(batch.value, batch_class)) batch.raise_wrong_class("a Batch");
  return {.row_offsets = call.indices(SLOT(batch, "row_offsets")),
          .cache_lengths = call.indices(SLOT(batch, "cache_lengths")),
          .lengths_include_new = SLOT(batch, "lengths_include_new").flag(),
          .cache_starts = call.optional_indices(SLOT(batch, "cache_starts"))};
}

PagedCache to_cache(Call& call, const Argument& cache, Access access) {
  if (!nb::isinstance(cache.value, cache_class)) cache.raise_wrong_class("a PagedCache");
  PagedCache result;
  if (const Status status = parse_format(SLOT(cache, "format").text(), result.format); !status.ok()) {
    raise_if_failed({status.code(), std::string(cache.operation) + ": " + cache.name + "." + status.message()});
  }
  result.data = cache_data(call, SLOT(cache, "data"), result.format, access);
  result.page_table = call.optional_indices(SLOT(cache, "page_table"));
  if (const Argument scale = SLOT(cache, "scale"); !scale.is_none()) result.scale = scale.real();
  if (const Argument scales = SLOT(cache, "scales"); !scales.is_none()) {
    const View view = view_in_place(call, scales, access);
    if (!view.has_dtype()) raise_wrong_dtype(scales, kFloat32.types);
    result.scales = view.tensor;
  }
  return result;
}

Keys to_keys(Call& call, const Argument& keys) {
  if (!nb::isinstance(keys.value, keys_class)) {
    if (!nb::isinstance(keys.value, cache_class)) keys.raise_wrong_class("a Keys or a PagedCache");
    return {.cache = to_cache(call, keys)};
  }
  return {.cache = to_cache(call, SLOT(keys, "cache")),
          .indices = call.optional_indices(SLOT(keys, "indices")),
          .lengths = call.optional_indices(SLOT(keys, "lengths")),
          .physical = SLOT(keys, "physical").flag()};
}

MaskSteps to_mask_steps(Call& call, const Argument& mask) {
  MaskSteps steps;
  if (!mask.is_none()) add_mask_steps(call, mask, 0, steps);
  return steps;
}

nb::object to_selection(const nb::object& results) {
  // A named tuple's own constructor is Python code that ends in this call.
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  const auto given = nb::borrow<nb::tuple>(results);
  const nb::tuple arguments =
      nb::make_tuple(given.size() == 3 ? given : nb::make_tuple(given[0], given[1], nb::none()));
  PyObject* selection = new_tuple(reinterpret_cast<PyTypeObject*>(selection_class.ptr()), arguments.ptr(), nullptr);
  if (selection == nullptr) throw nb::python_error();
  return nb::steal(selection);
}

ScaleRule to_scale_rule(const Argument& rule) {
  return rule.choice<ScaleRule>({{"pow2", ScaleRule::kPow2}, {"amax", ScaleRule::kAmax}});
}

}  // namespace sparsemla::python
