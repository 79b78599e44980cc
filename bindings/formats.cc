// The descriptions in src/formats, as the dictionaries that sparsemla._formats reads.
#include "formats/formats.h"

#include "definitions.h"

namespace sparsemla::python {
namespace {

namespace nb = nanobind;

const char* name_of(ScaleType type) {
  switch (type) {
    case ScaleType::kNone: break;
    case ScaleType::kWholeCache: return "whole_cache";
    case ScaleType::kFloat32: return "float32";
    case ScaleType::kE8m0: return "e8m0";
    case ScaleType::kE4m3: return "float8_e4m3fn";
  }
  return "none";
}

nb::dict describe(const Segment& segment) {
  nb::dict fields;
  fields["dtype"] = segment.type_name();
  fields["bits"] = segment.bits();
  fields["channels"] = segment.channels;
  fields["offset"] = segment.offset;
  return fields;
}

nb::dict describe(const Scales& scales) {
  nb::dict fields;
  fields["type"] = name_of(scales.type);
  fields["group_channels"] = scales.group_channels;
  fields["after_rows"] = scales.place == ScalePlace::kAfterRows;
  fields["offset"] = scales.offset;
  fields["bytes"] = scales.bytes;
  return fields;
}

nb::list layouts() {
  nb::list all;
  formats::for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
    nb::dict fields;
    fields["format"] = spec.name;
    fields["role"] = spec.role == CacheRole::kAttention ? "attention" : "indexer";
    fields["row_bytes"] = variant.row_bytes;
    fields["value_width"] = variant.layout.value_width;
    fields["quantized"] = describe(variant.layout.quantized);
    fields["plain"] = describe(variant.layout.plain);
    fields["scales"] = describe(variant.layout.scales);
    all.append(fields);
  });
  return all;
}

}  // namespace

void define_formats(nb::module_& module) { module.def("layouts", layouts); }

}  // namespace sparsemla::python
