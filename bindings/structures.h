// Reads Python's arguments into the structs that several operations of the C++ API share.
#pragma once

#include <optional>
#include <vector>

#include "call.h"

namespace sparsemla::python {

void set_structure_classes(nb::handle batch, nb::handle cache, nb::handle keys, nb::handle mask, nb::handle selection,
                           nb::handle norm, nb::handle rotation);

inline constexpr Needs kIndexQueries{"float8_e4m3fn", kVectorBytes};

enum class Access { kRead, kWrite };

// Whether an argument is the pair with these `members`, and not one tensor.
bool is_pair(const Argument& argument, const char* members);

Batch to_batch(Call& call, const Argument& batch);
PagedCache to_cache(Call& call, const Argument& cache, Access access = Access::kRead);
Keys to_keys(Call& call, const Argument& keys);
Mask to_mask(Call& call, const Argument& mask);
Norm to_norm(Call& call, const Argument& norm);
Rotation to_rotation(Call& call, const Argument& rotation);
ScaleRule to_scale_rule(const Argument& rule);
std::optional<int> optional_integer(const Argument& number, int least, int most);

// The arguments that index_scores and select share.
struct IndexQueryHandles {
  nb::handle q, weights, cache, batch, kpool, causal, starts, ends, mask, relu, groups, within;
};
IndexQuery to_index_query(Call& call, const IndexQueryHandles& given);

// The axes of a result before its columns: the rows, and the groups if there are any.
std::vector<int64_t> leading_axes(const IndexQuery& query);

// Declares that the call returns one of Python's Selections, or a pair of them, and takes `out=` for all their tensors.
void expect_selections(Call& call, nb::handle out, bool pair, bool scores);

// The next of these. Of a pair, the second is the `entries`.
Selection selection_output(Call& call, std::vector<int64_t> leading, int64_t columns, int k, bool scores,
                           bool entries = false);

}  // namespace sparsemla::python
