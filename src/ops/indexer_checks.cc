#include "ops/indexer_checks.h"

#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/mask_access.h"

namespace sparsemla::ops {

ScoringView check_index_query(Checker& check, const IndexQuery& query, Axis& rows) {
  ScoringView view;
  view.cache = check_cache(check, "cache", query.cache, CacheRole::kIndexer);
  view.batch = check_batch(check, query.batch);
  check_page_table(check, "cache", query.cache, view.batch, view.cache);

  Axis heads = Axis::heads();
  Axis width = width_of(query.cache, view.cache);
  view.q = check.input("q", query.q, DType::kFloat8E4M3, {rows, heads, width}, kVectorAlignment).cube<const uint8_t>();
  view.weights = check.input("weights", query.weights, DType::kFloat32, {rows, heads}).matrix<const float>();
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

Axis expanded_columns(Checker& check, int32_t pools, int32_t kpool, bool with_tail) {
  const int64_t columns = int64_t{pools} * kpool + (with_tail ? kpool - 1 : 0);
  return Axis::fixed("columns", check.parameter("the number of expanded columns", columns, 0, kMaxColumns),
                     "the result");
}

SelectionView check_selection(Checker& check, const Selection& out, Axis& rows, Axis columns, int32_t k) {
  SelectionView view{.columns = columns.size};
  view.indices = check.output("out.indices", out.indices, DType::kInt32, {rows, columns}).matrix<int32_t>();
  view.lengths = check.output("out.lengths", out.lengths, DType::kInt32, {rows}).pointer<int32_t>();
  if (out.scores.given()) {
    Axis chosen = Axis::fixed("columns", k, "the result");
    view.scores = check.output("out.scores", out.scores, DType::kFloat32, {rows, chosen}).matrix<float>();
  }
  return view;
}

}  // namespace sparsemla::ops
