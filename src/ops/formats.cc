#include "formats/formats.h"

#include "ops/cache_checks.h"
#include "sparsemla/cache.h"

namespace sparsemla {

std::string_view format_name(Format format) {
  const FormatSpec* spec = ops::find_format(format);
  return spec != nullptr ? spec->name : "unknown";
}

Status parse_format(std::string_view name, Format& format) {
  for (const FormatSpec& spec : formats::kAll) {
    if (name != spec.name) continue;
    format = spec.format;
    return {};
  }
  ops::Alternatives names;
  for (const FormatSpec& spec : formats::kAll) names.add(spec.name);
  return {StatusCode::kInvalidArgument, ops::concatenate("format is '", name, "', but must be ", names.text())};
}

Status cache_width(const PagedCache& cache, int& width) {
  ops::Checker check("PagedCache", ops::Purpose::kShapesOnly);
  const CacheView view = ops::check_cache(check, "cache", cache);
  if (check.ok()) width = view.layout.width();
  return check.status();
}

}  // namespace sparsemla
