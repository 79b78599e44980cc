#include "calls.h"

#include <stdexcept>

#include "case.h"
#include "sparsemla/sparsemla.h"

namespace sparsemla::test {
namespace {

constexpr DType kInt = DType::kInt32;
constexpr DType kFloat = DType::kFloat32;
constexpr int kValueWidth = 512;

// `tokens` are the new ones of each request.
int rows_of(Case& c) { return c.number("requests", 1) * c.number("tokens", 1); }

Batch make_batch(Case& c) {
  const int requests = c.number("requests", 1);
  return {.row_offsets = c.tensor(kInt, {requests + 1}), .cache_lengths = c.tensor(kInt, {requests})};
}

// `kind` is a format and the elements of its rows, as in deepseek_v32/656.
PagedCache make_cache(Case& c, const std::string& kind) {
  const size_t slash = kind.find('/');
  PagedCache cache;
  const Status known = parse_format(kind.substr(0, slash), cache.format);
  if (!known.ok()) throw std::invalid_argument(known.message());
  const DType dtype = cache.format == Format::kBf16   ? DType::kBFloat16
                      : cache.format == Format::kFp16 ? DType::kFloat16
                                                      : DType::kUInt8;
  const int page_size = c.number("page", 64);
  const int pages = (c.number("context", 8192) + page_size - 1) / page_size;
  const int row = std::stoi(kind.substr(slash + 1));
  if (c.has("key_heads")) {
    cache.data = c.tensor(dtype, {pages, page_size, c.number("key_heads", 0), row});
    cache.values = c.tensor(dtype, {pages, page_size, c.number("key_heads", 0), c.number("value_width", row)});
  } else {
    cache.data = c.tensor(dtype, {pages, page_size, row});
  }
  if (c.has("unaligned")) cache.data.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(cache.data.data) + 4);
  cache.page_table = c.tensor(kInt, {c.number("requests", 1), pages});
  if (cache.format == Format::kFp8) cache.scale = 1.0F;
  return cache;
}

PagedCache main_cache(Case& c) { return make_cache(c, c.text("cache", "deepseek_v32/656")); }
PagedCache index_cache(Case& c) { return make_cache(c, c.text("cache", "index_fp8/132")); }

int width_of(const PagedCache& cache) {
  int width = 0;
  const Status known = cache_width(cache, width);
  if (!known.ok()) throw std::invalid_argument(known.message());
  return width;
}

// One entry for each of `rows`, or one key or value for each of their key heads.
Tensor make_entries(Case& c, DType dtype, int rows, const PagedCache& cache) {
  if (!cache.values.given()) return c.tensor(dtype, {rows, width_of(cache)});
  return c.tensor(dtype, {rows, cache.data.shape[2], width_of(cache)});
}

Mask make_mask(Case& c) {
  if (c.has("tree")) return masks::tree(c.tensor(kInt, {rows_of(c)}));
  if (c.has("window")) return masks::sliding_window(c.number("window", 0));
  if (c.has("bias")) return masks::causal() & masks::relative_bias(c.tensor(kFloat, {rows_of(c), 1, 128}));
  return {};
}

// Sparse if the option `k` is given.
Keys make_keys(Case& c, const PagedCache& cache, const std::string& k) {
  Keys keys{.cache = cache, .lengths = c.tensor(kInt, {rows_of(c)})};
  if (c.has(k)) keys.indices = c.tensor(kInt, {rows_of(c), c.number(k, 0)});
  keys.physical = c.has("physical");
  keys.block = c.number(k + "_block", 1);
  return keys;
}

// With an axis for groups, if that option is given.
Tensor make_rows(Case& c, DType dtype, int rows, int64_t columns) {
  return c.has("groups") ? c.tensor(dtype, {rows, c.number("groups", 0), columns}) : c.tensor(dtype, {rows, columns});
}

Selection make_selection(Case& c, int rows, int columns) {
  return {.indices = make_rows(c, kInt, rows, columns),
          .lengths = c.has("groups") ? c.tensor(kInt, {rows, c.number("groups", 0)}) : c.tensor(kInt, {rows})};
}

IndexQuery make_query(Case& c) {
  const PagedCache cache = index_cache(c);
  const int heads = c.number("heads", 64);
  const DType dtype = cache.format == Format::kBf16 ? DType::kBFloat16 : DType::kFloat8E4M3;
  return {.q = c.tensor(dtype, {rows_of(c), heads, width_of(cache)}),
          .weights = c.has("no_weights") ? Tensor() : c.tensor(kFloat, {rows_of(c), heads}),
          .cache = cache,
          .batch = make_batch(c),
          .kpool = c.number("kpool", 1),
          .mask = make_mask(c),
          .relu = !c.has("no_relu"),
          .groups = c.has("groups") ? std::optional(c.number("groups", 0)) : std::nullopt,
          .within = c.has("within") ? Blocks{c.tensor(kInt, {rows_of(c), c.number("within", 0)}), 8} : Blocks()};
}

AttentionArgs attention_args(Case& c) {
  const PagedCache cache = main_cache(c);
  const int rows = rows_of(c);
  const int heads = c.number("heads", 128);
  const DType dtype = c.dtype("type", cache.format == Format::kFp16 ? "fp16" : "bf16");
  const int64_t value_width = cache.values.given() ? cache.values.shape[3] : kValueWidth;
  AttentionArgs args{.q = c.tensor(dtype, {rows, heads, width_of(cache)}),
                     .keys = make_keys(c, cache, "k"),
                     .batch = c.has("physical") ? Batch() : make_batch(c),
                     .scale = 1.0F,
                     .mask = make_mask(c),
                     .splits = c.number("splits", 0),
                     .batch_invariant = c.has("batch_invariant"),
                     .out = c.tensor(dtype, {rows, heads, value_width}),
                     .lse = c.tensor(kFloat, {rows, heads})};
  if (!args.keys.indices.given()) args.keys.lengths = {};
  if (c.has("softcap")) args.softcap = 50.0F;
  if (c.has("gate")) args.gate = c.tensor(dtype, {rows, heads, value_width});
  if (c.has("extra")) args.extra = make_keys(c, make_cache(c, c.text("extra", "")), "extra_k");
  return args;
}

MergeAttentionArgs merge_attention_args(Case& c) {
  const int parts = c.number("parts", 2);
  const int rows = c.number("rows", 1);
  const int heads = c.number("heads", 128);
  const DType dtype = c.dtype("type", "bf16");
  const int width = c.number("width", kValueWidth);
  return {.outs = c.tensor(dtype, {parts, rows, heads, width}),
          .lses = c.tensor(kFloat, {parts, rows, heads}),
          .out = c.tensor(dtype, {rows, heads, width}),
          .lse = c.tensor(kFloat, {rows, heads})};
}

// Of the first `norm` channels, if that option is given.
Norm make_norm(Case& c) {
  if (!c.has("norm")) return {};
  return {.kind = NormKind::kRms, .eps = 1e-6F, .end = c.number("norm", 0)};
}

// Of the last `rotate` channels, if that option is given.
Rotation make_rotation(Case& c, int rows) {
  if (!c.has("rotate")) return {};
  return {.table = c.tensor(kFloat, {4096, c.number("rotate", 0)}),
          .positions = c.tensor(kInt, {rows}),
          .interleaved = true};
}

AppendArgs append_args(Case& c) {
  const PagedCache cache = main_cache(c);
  return {.cache = cache,
          .rows = make_entries(c, c.dtype("type", "bf16"), rows_of(c), cache),
          .batch = make_batch(c),
          .norm = make_norm(c),
          .rotation = make_rotation(c, rows_of(c)),
          .values = cache.values.given() ? make_entries(c, c.dtype("type", "bf16"), rows_of(c), cache) : Tensor()};
}

NormRopeArgs norm_rope_args(Case& c) {
  const int rows = c.number("rows", 1);
  const auto heads = [&] {
    return c.tensor(c.dtype("type", "bf16"), {rows, c.number("heads", 128), c.number("width", 64)});
  };
  return {.x = heads(), .norm = make_norm(c), .rotation = make_rotation(c, rows), .out = heads()};
}

CopyEntriesArgs copy_entries_args(Case& c) {
  const int rows = c.number("rows", 1);
  return {.cache = main_cache(c),
          .sources = c.tensor(kInt, {rows}),
          .destinations = c.tensor(kInt, {rows}),
          .disjoint = c.has("disjoint")};
}

GatherArgs gather_args(Case& c) {
  const PagedCache cache = main_cache(c);
  const int rows = c.number("rows", 1);
  return {.cache = cache,
          .slots = c.tensor(kInt, {rows}),
          .out = make_entries(c, kFloat, rows, cache),
          .out_values = cache.values.given() ? make_entries(c, kFloat, rows, cache) : Tensor()};
}

AppendPooledArgs append_pooled_args(Case& c) {
  const PagedCache cache = index_cache(c);
  const int halves = c.has("overlap") ? 2 : 1;
  const int width = halves * width_of(cache);
  const int kpool = c.number("kpool", 4);
  const DType dtype = c.dtype("type", "bf16");
  Tensor keys = c.tensor(dtype, {rows_of(c), width});
  if (c.has("unaligned_keys")) keys.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(keys.data) + 4);
  return {.cache = cache,
          .keys = keys,
          .gates = c.tensor(dtype, {rows_of(c), width}),
          .ape = c.tensor(kFloat, {kpool, width}),
          .tail = c.tensor(dtype, {c.number("requests", 1), 2, int64_t{halves} * kpool, width}),
          .batch = make_batch(c),
          .max_drafts = 0,
          .overlap = halves == 2,
          .norm = make_norm(c),
          .rotation = make_rotation(c, rows_of(c))};
}

ExpandPoolsArgs expand_pools_args(Case& c) {
  const int k = c.number("k", 512);
  const int kpool = c.number("kpool", 4);
  return {.pool_ids = c.tensor(kInt, {rows_of(c), k}),
          .batch = make_batch(c),
          .kpool = kpool,
          .out = c.tensor(kInt, {rows_of(c), k * kpool})};
}

QuantizeIndexQueriesArgs quantize_args(Case& c) {
  const int rows = c.number("rows", 1);
  const int heads = c.number("heads", 64);
  const int width = c.number("width", 128);
  return {.q = c.tensor(c.dtype("type", "bf16"), {rows, heads, width}),
          .weights = c.tensor(kFloat, {rows, heads}),
          .out_q = c.tensor(DType::kFloat8E4M3, {rows, heads, width}),
          .out_weights = c.tensor(kFloat, {rows, heads}),
          .rotation = make_rotation(c, rows)};
}

IndexScoresArgs index_scores_args(Case& c) {
  const IndexQuery query = make_query(c);
  const int64_t capacity = query.cache.page_table.shape[1] * query.cache.data.shape[1];
  return {.query = query, .out = make_rows(c, kFloat, rows_of(c), capacity)};
}

SelectArgs select_args(Case& c) {
  const IndexQuery query = make_query(c);
  const int k = c.number("k", 2048);
  SelectArgs args{.query = query,
                  .k = k,
                  .out = make_selection(c, rows_of(c), k * query.kpool),
                  .block = c.number("block", 1),
                  .first = c.number("first", 0),
                  .last = c.number("last", 0)};
  if (c.has("entry_k")) {
    args.entry_k = c.number("entry_k", 0);
    args.entries_out = make_selection(c, rows_of(c), *args.entry_k);
  }
  return args;
}

MergeTopKArgs merge_top_k_args(Case& c) {
  const int parts = c.number("parts", 2);
  const int rows = c.number("rows", 1);
  const int k = c.number("k", 2048);
  return {.scores = c.tensor(kFloat, {parts, rows, k}),
          .indices = c.tensor(kInt, {parts, rows, k}),
          .k = k,
          .out = make_selection(c, rows, k)};
}

TopKArgs top_k_args(Case& c) {
  const int rows = c.number("rows", 1);
  const int k = c.number("k", 2048);
  const DType dtype = c.dtype("type", "f32");
  return {.x = c.tensor(dtype, {rows, c.number("columns", 131072)}),
          .k = k,
          .order = c.has("by_index") ? TopKOrder::kIndex : TopKOrder::kValue,
          .out_values = c.tensor(dtype, {rows, k}),
          .out_indices = c.tensor(kInt, {rows, k})};
}

LogitAdjustments adjustments(Case& c, int requests) {
  if (!c.has("history")) return {};
  return {.history = c.tensor(kInt, {requests, c.number("history", 0)}), .repetition_penalty = {1.1F}};
}

SampleArgs sample_args(Case& c) {
  const int rows = c.number("rows", 1);
  return {.logits = c.tensor(c.dtype("type", "f32"), {rows, c.number("columns", 129280)}),
          .top_k = {c.number("k", 0)},
          .top_p = {c.has("top_p") ? 0.9F : 1.0F},
          .seed = {.value = 1},
          .out_tokens = c.tensor(kInt, {rows}),
          .out_valid = c.tensor(DType::kBool, {rows}),
          .adjustments = adjustments(c, rows)};
}

// Each request has three drafts.
VerifyArgs verify_args(Case& c) {
  const int requests = c.number("requests", 1);
  const int rows = 4 * requests;
  return {.logits = c.tensor(c.dtype("type", "f32"), {rows, c.number("columns", 129280)}),
          .drafts = c.tensor(kInt, {rows}),
          .row_offsets = c.tensor(kInt, {requests + 1}),
          .seed = {.value = 1},
          .out_tokens = c.tensor(kInt, {rows}),
          .out_lengths = c.tensor(kInt, {requests}),
          .out_rows = c.tensor(kInt, {rows}),
          .out_valid = c.tensor(DType::kBool, {requests}),
          .adjustments = adjustments(c, requests)};
}

template <class Args>
LaunchPlan record(Case& c, Status (*operation)(const Args&, const Execution&), const Args& args) {
  c.check_all_read();
  LaunchPlan plan;
  if constexpr (requires { workspace_size(args, c.backend(), plan.workspace_bytes); }) {
    plan.status = workspace_size(args, c.backend(), plan.workspace_bytes);
    if (!plan.status.ok()) return plan;
  }
  plan.status =
      operation(args, {.backend = c.backend(), .workspace = c.allocate(), .workspace_bytes = plan.workspace_bytes});
  plan.launches = take_launches();
  return plan;
}

}  // namespace

LaunchPlan plan_of(const std::string& line) {
  Case c(line);
  const std::string& name = c.operation();
  if (name == "attention") return record(c, attention, attention_args(c));
  if (name == "merge_attention") return record(c, merge_attention, merge_attention_args(c));
  if (name == "append") return record(c, append, append_args(c));
  if (name == "norm_rope") return record(c, norm_rope, norm_rope_args(c));
  if (name == "copy_entries") return record(c, copy_entries, copy_entries_args(c));
  if (name == "gather") return record(c, gather, gather_args(c));
  if (name == "append_pooled") return record(c, append_pooled, append_pooled_args(c));
  if (name == "expand_pools") return record(c, expand_pools, expand_pools_args(c));
  if (name == "quantize_index_queries") return record(c, quantize_index_queries, quantize_args(c));
  if (name == "index_scores") return record(c, index_scores, index_scores_args(c));
  if (name == "select") return record(c, select, select_args(c));
  if (name == "merge_top_k") return record(c, merge_top_k, merge_top_k_args(c));
  if (name == "top_k") return record(c, top_k, top_k_args(c));
  if (name == "sample") return record(c, sample, sample_args(c));
  if (name == "verify") return record(c, verify, verify_args(c));
  throw std::invalid_argument("there is no operation named " + name);
}

bool needs_sm80(const std::string& line) {
  const Case c(line);
  return c.backend() == Backend::kSm80 || fake_gpu(c.device()).compute_capability != 90;
}

bool is_built([[maybe_unused]] const std::string& line) {
#ifdef SPARSEMLA_WITH_SM80
  return true;
#else
  return !needs_sm80(line);
#endif
}

}  // namespace sparsemla::test
