#include "structures.h"

#include <nanobind/stl/string_view.h>

#include <optional>
#include <string>

#include "core/limits.h"
#include "fields.h"
#include "shapes.h"
#include "slot_reader.h"

namespace sparsemla::python {
namespace {

nb::handle batch_class;
nb::handle cache_class;
nb::handle keys_class;
nb::handle mask_class;
nb::handle selection_class;
nb::handle norm_class;
nb::handle rotation_class;

// A macro, so that nanobind sees a literal and interns it once.
#define MEMBER(owner, name) call.member(owner, nb::getattr((owner).value, name), name)

// The same for a structure whose class is above, with a reader for each place of use.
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

Tensor cache_scales(Call& call, const Argument& scales, Format format, Access access) {
  if (scales.is_none()) return {};
  const View view = view_in_place(call, scales, access);
  if (view.has_dtype()) return view.tensor;
  if (format == Format::kIndexFp8) raise_wrong_dtype(scales, kFloat32.types);
  if (view.element_bytes != 1) raise_wrong_dtype(scales, "uint8 or another type of one byte");
  Tensor bytes = view.tensor;  // Such as float8_e8m0fnu, which the C++ API lacks.
  bytes.dtype = DType::kUInt8;
  return bytes;
}

Format to_format(const Argument& cache, const Argument& name) {
  Format format{};
  if (const Status status = parse_format(name.text(), format); !status.ok()) {
    raise_if_failed({status.code(), std::string(cache.operation) + ": " + cache.name + "." + status.message()});
  }
  return format;
}

std::optional<float> optional_real(const Argument& number) {
  return number.is_none() ? std::nullopt : std::optional(number.real());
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

// An fp8 cache's scale, which may be a tensor if the cache has key heads.
void read_scale(Call& call, const Argument& scale, bool has_heads, std::optional<float>& shared, Tensor& per_head) {
  if (has_heads && !scale.is_none() && Framework::of(scale.value) != nullptr) {
    per_head = call.input(scale, kFloat32);
  } else {
    shared = optional_real(scale);
  }
}

// From indices, lengths and perhaps scores.
nb::object to_selection(const nb::tuple& given) {
  // A named tuple's own constructor is Python code that ends in this call.
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  const nb::tuple arguments =
      nb::make_tuple(given.size() == 3 ? given : nb::make_tuple(given[0], given[1], nb::none()));
  PyObject* selection = new_tuple(reinterpret_cast<PyTypeObject*>(selection_class.ptr()), arguments.ptr(), nullptr);
  if (selection == nullptr) throw nb::python_error();
  return nb::steal(selection);
}

// From the tensors of one, and then those of the other.
nb::object to_selections(const nb::tuple& given) {
  const size_t half = given.size() / 2;
  const auto part = [&](size_t at) {
    return to_selection(half == 2 ? nb::make_tuple(given[at], given[at + 1])
                                  : nb::make_tuple(given[at], given[at + 1], given[at + 2]));
  };
  return nb::make_tuple(part(0), part(half));
}

Blocks to_blocks(Call& call, const Argument& blocks) {
  if (blocks.is_none()) return {};
  const bool is_sequence = PyTuple_Check(blocks.value.ptr()) || PyList_Check(blocks.value.ptr());
  if (!is_sequence || nb::len(blocks.value) != 2) blocks.raise_wrong_class("the pair (ids, size)");
  const auto part = [&](int index, const char* name) {
    return call.member(blocks, nb::object(blocks.value[index]), name);
  };
  return EVERY_FIELD(Blocks, {.ids = call.indices(part(0, "ids")), .size = part(1, "size").integer(1, kMaxColumns)});
}

}  // namespace

void set_structure_classes(nb::handle batch, nb::handle cache, nb::handle keys, nb::handle mask, nb::handle selection,
                           nb::handle norm, nb::handle rotation) {
  batch_class = batch.inc_ref();
  cache_class = cache.inc_ref();
  keys_class = keys.inc_ref();
  mask_class = mask.inc_ref();
  selection_class = selection.inc_ref();
  norm_class = norm.inc_ref();
  rotation_class = rotation.inc_ref();
}

bool is_pair(const Argument& argument, const char* members) {
  if (!PyTuple_Check(argument.value.ptr()) && !PyList_Check(argument.value.ptr())) return false;
  if (const size_t count = nb::len(argument.value); count != 2) {
    argument.raise_value_error("has " + std::to_string(count) + " entries, but must be a tensor or " + members);
  }
  return true;
}

Batch to_batch(Call& call, const Argument& batch) {
  if (!nb::isinstance(batch.value, batch_class)) batch.raise_wrong_class("a Batch");
  return EVERY_FIELD(Batch, {.row_offsets = call.indices(SLOT(batch, "row_offsets")),
                             .cache_lengths = call.indices(SLOT(batch, "cache_lengths")),
                             .lengths_include_new = SLOT(batch, "lengths_include_new").flag(),
                             .cache_starts = call.optional_indices(SLOT(batch, "cache_starts"))});
}

PagedCache to_cache(Call& call, const Argument& cache, Access access) {
  if (!nb::isinstance(cache.value, cache_class)) cache.raise_wrong_class("a PagedCache");
  const Format format = to_format(cache, SLOT(cache, "format"));
  const Argument values = SLOT(cache, "values");
  const bool has_heads = !values.is_none();
  auto result = EVERY_FIELD(PagedCache, {.data = cache_data(call, SLOT(cache, "data"), format, access),
                                         .format = format,
                                         .page_table = call.optional_indices(SLOT(cache, "page_table")),
                                         .scale = {},
                                         .scales = cache_scales(call, SLOT(cache, "scales"), format, access),
                                         .values = has_heads ? cache_data(call, values, format, access) : Tensor{},
                                         .value_scale = {},
                                         .head_scales = {},
                                         .value_head_scales = {}});
  read_scale(call, SLOT(cache, "scale"), has_heads, result.scale, result.head_scales);
  read_scale(call, SLOT(cache, "value_scale"), has_heads, result.value_scale, result.value_head_scales);
  return result;
}

Keys to_keys(Call& call, const Argument& keys) {
  if (!nb::isinstance(keys.value, keys_class)) {
    if (!nb::isinstance(keys.value, cache_class)) keys.raise_wrong_class("a Keys or a PagedCache");
    return {.cache = to_cache(call, keys)};
  }
  return EVERY_FIELD(Keys, {.cache = to_cache(call, SLOT(keys, "cache")),
                            .indices = call.optional_indices(SLOT(keys, "indices")),
                            .lengths = call.optional_indices(SLOT(keys, "lengths")),
                            .physical = SLOT(keys, "physical").flag(),
                            .block = SLOT(keys, "block").integer(1)});
}

Mask to_mask(Call& call, const Argument& mask) {
  if (mask.is_none()) return {};
  add_mask_steps(call, mask, 0, call.mask_steps());
  return build_mask(call.mask_steps());
}

Norm to_norm(Call& call, const Argument& norm) {
  if (norm.is_none()) return {};
  if (!nb::isinstance(norm.value, norm_class)) norm.raise_wrong_class("a Norm");
  const auto kind = SLOT(norm, "kind").choice<NormKind>({{"rms", NormKind::kRms}, {"layer", NormKind::kLayer}});
  return EVERY_FIELD(Norm, {.kind = kind,
                            .weight = call.optional_input(SLOT(norm, "weight"), kAlignedFloats),
                            .bias = call.optional_input(SLOT(norm, "bias"), kAlignedFloats),
                            .eps = SLOT(norm, "eps").real(),
                            .unit_offset = SLOT(norm, "unit_offset").flag(),
                            .start = SLOT(norm, "start").integer(0),
                            .end = optional_integer(SLOT(norm, "end"), 0, INT32_MAX)});
}

Rotation to_rotation(Call& call, const Argument& rotation) {
  using enum RotatedChannels;
  if (rotation.is_none()) return {};
  if (!nb::isinstance(rotation.value, rotation_class)) rotation.raise_wrong_class("a Rotation");
  const auto channels = SLOT(rotation, "channels").choice<RotatedChannels>({{"first", kFirst}, {"last", kLast}});
  return EVERY_FIELD(Rotation, {.table = call.input(SLOT(rotation, "table"), {kFloat32.types, kVectorBytes}),
                                .positions = call.optional_wide_indices(SLOT(rotation, "positions")),
                                .interleaved = SLOT(rotation, "interleaved").flag(),
                                .channels = channels,
                                .inverse = SLOT(rotation, "inverse").flag()});
}

ScaleRule to_scale_rule(const Argument& rule) {
  return rule.choice<ScaleRule>({{"pow2", ScaleRule::kPow2}, {"amax", ScaleRule::kAmax}});
}

std::optional<int> optional_integer(const Argument& number, int least, int most) {
  return number.is_none() ? std::nullopt : std::optional(number.integer(least, most));
}

IndexQuery to_index_query(Call& call, const IndexQueryHandles& given) {
  const auto& [q, weights, cache, batch, kpool, causal, starts, ends, mask, relu, groups, within] = given;
  return EVERY_FIELD(IndexQuery,
                     {.q = call.input(ARG(q), {"float8_e4m3fn, or bfloat16 for a bf16 cache", kVectorBytes}),
                      .weights = call.optional_input(ARG(weights), kFloat32),
                      .cache = to_cache(call, ARG(cache)),
                      .batch = to_batch(call, ARG(batch)),
                      .kpool = ARG(kpool).integer(1, kMaxPool),
                      .causal = ARG(causal).flag(),
                      .starts = call.optional_indices(ARG(starts)),
                      .ends = call.optional_indices(ARG(ends)),
                      .mask = to_mask(call, ARG(mask)),
                      .relu = ARG(relu).flag(),
                      .groups = optional_integer(ARG(groups), 1, kMaxHeads),
                      .within = to_blocks(call, ARG(within))});
}

std::vector<int64_t> leading_axes(const IndexQuery& query) {
  std::vector<int64_t> axes;
  axes.reserve(3);  // With room for the columns.
  axes.push_back(extent(query.q, 0));
  if (query.groups) axes.push_back(*query.groups);
  return axes;
}

void expect_selections(Call& call, nb::handle out, bool pair, bool scores) {
  call.expect_outputs(out, (scores ? 3 : 2) * (pair ? 2 : 1), /*spare=*/!scores && !pair);
  call.wrap_results(pair ? to_selections : to_selection);
}

Selection selection_output(Call& call, std::vector<int64_t> leading, int64_t columns, int k, bool scores,
                           bool entries) {
  const size_t rank = leading.size();
  leading.push_back(columns);
  Selection selection;
  selection.indices = call.output(entries ? "entries.indices" : "indices", leading, DType::kInt32, kInt32);
  selection.lengths =
      call.output(entries ? "entries.lengths" : "lengths", Shape(leading).first(rank), DType::kInt32, kInt32);
  leading.back() = k;
  if (scores) selection.scores = call.output(entries ? "entries.scores" : "scores", leading, DType::kFloat32, kFloat32);
  return selection;
}

}  // namespace sparsemla::python
