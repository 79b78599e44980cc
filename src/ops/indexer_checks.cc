#include "ops/indexer_checks.h"

#include "formats/index_plain.h"
#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/mask_access.h"

namespace sparsemla::ops {
namespace {

BlocksView check_within(Checker& check, const Blocks& within, Axis& rows, const ScoringOptions& options) {
  if (!within.given()) return {};
  Axis count = Axis::columns();
  Axis groups = Axis::fixed("groups", options.groups, "the result");
  const bool by_group = options.has_group_axis && within.ids.rank == 3;
  const CheckedTensor ids = by_group ? check.input("within.ids", within.ids, DType::kInt32, {rows, groups, count})
                                     : check.input("within.ids", within.ids, DType::kInt32, {rows, count});
  return {.ids = {ids.pointer<const int32_t>(), ids.stride(0), by_group ? ids.stride(1) : 0},
          .count = count.size,
          .size = Divisor(check.parameter("within.size", within.size, 1, kMaxColumns))};
}

}  // namespace

ScoringView check_index_query(Checker& check, const IndexQuery& query, Axis& rows) {
  ScoringView view;
  view.cache = check_cache(check, "cache", query.cache, CacheRole::kIndexer);
  view.batch = check_batch(check, query.batch);
  check_page_table(check, "cache", query.cache, view.batch, view.cache);

  Axis heads = Axis::heads();
  Axis width = width_of(query.cache, view.cache);
  const DType q_type = formats::query_type(view.cache.layout);
  const CheckedTensor q = check.input("q", query.q, q_type, {rows, heads, width}, kVectorAlignment);
  view.q = {q.pointer<const uint8_t>(), q.byte_stride(0), q.byte_stride(1)};
  if (query.weights.given()) {
    view.weights = check.input("weights", query.weights, DType::kFloat32, {rows, heads}).matrix<const float>();
  }
  view.rows = rows.size;
  view.heads = heads.size;
  view.kpool = Divisor(check.parameter("kpool", query.kpool, 1, kMaxPool));
  view.causal = query.causal;
  view.bounds = {check.optional_ints("starts", query.starts, rows), check.optional_ints("ends", query.ends, rows)};

  check.require(query.causal || !query.mask.given(), "mask is given, but causal is false");
  if (const Tensor* parents = MaskAccess::lone_tree(check, query.mask)) {
    check.require(query.kpool == 1, "mask is a Tree, but kpool is ", query.kpool,
                  ": a pool of consecutive drafts would mix their branches");
    view.parents = check.input("the mask's Tree parents", *parents, DType::kInt32, {rows}).pointer<const int32_t>();
    view.tree.rows = rows.size;
  }
  return view;
}

ScoringOptions check_scoring_options(Checker& check, const IndexQuery& query, Axis& rows, int32_t heads) {
  ScoringOptions options{.relu = query.relu,
                         .has_group_axis = query.groups.has_value(),
                         .groups = check.parameter("groups", query.groups.value_or(1), 1, kMaxHeads)};
  check.require(heads % options.groups == 0, "q has ", heads, " heads, which do not divide into ", options.groups,
                " groups");
  options.within = check_within(check, query.within, rows, options);
  return options;
}

CheckedTensor check_group_rows(Checker& check, const Name& name, const Tensor& tensor, DType dtype, Axis& rows,
                               const ScoringOptions& options, Axis columns) {
  if (!options.has_group_axis) return check.output(name, tensor, dtype, {rows, columns});
  Axis groups = Axis::fixed("groups", options.groups, "the result");
  return check.output(name, tensor, dtype, {rows, groups, columns});
}

Axis expanded_columns(Checker& check, int32_t pools, int32_t kpool, bool with_tail) {
  const int64_t columns = int64_t{pools} * kpool + (with_tail ? kpool - 1 : 0);
  return Axis::fixed("columns", check.parameter("the number of expanded columns", columns, 0, kMaxColumns),
                     "the result");
}

SelectionView check_selection(Checker& check, const Name& name, const Selection& out, Axis& rows,
                              const ScoringOptions& options, Axis columns, int32_t k) {
  const CheckedTensor indices =
      check_group_rows(check, name.member(".indices"), out.indices, DType::kInt32, rows, options, columns);
  Axis groups = Axis::fixed("groups", options.groups, "the result");
  const CheckedTensor lengths = options.has_group_axis
                                    ? check.output(name.member(".lengths"), out.lengths, DType::kInt32, {rows, groups})
                                    : check.output(name.member(".lengths"), out.lengths, DType::kInt32, {rows});
  const CheckedTensor scores = out.scores.given()
                                   ? check_group_rows(check, name.member(".scores"), out.scores, DType::kFloat32, rows,
                                                      options, Axis::fixed("columns", k, "the result"))
                                   : CheckedTensor();
  SelectionView view{.indices = indices.matrix<int32_t>(),
                     .columns = columns.size,
                     .lengths = lengths.pointer<int32_t>(),
                     .scores = scores.matrix<float>()};
  if (options.has_group_axis) {
    view.indices_group_stride = indices.stride(1);
    view.lengths_row_stride = lengths.stride(0);
    view.scores_group_stride = scores.stride(1);
  }
  return view;
}

}  // namespace sparsemla::ops
