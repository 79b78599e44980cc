#include "backends/cuda/attention/sharing/sharing.h"

#include <algorithm>

#include "core/status_macros.h"

namespace sparsemla::gpu::attention {
namespace {

constexpr int32_t kCopyPageSize = 64;

// More rows take several series of launches. For an FP8 cache, this leaves room for a copy of 180,000 keys.
constexpr size_t kUnionBytesBesideCopy = size_t{36} << 20;
constexpr size_t kUnionBytes = size_t{144} << 20;

// Cuts the workspace into arrays. Without a workspace it only counts.
class Arrays {
 public:
  explicit Arrays(std::byte* workspace) : workspace_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t start = round_up(workspace_ + bytes_, kAlignment);
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  size_t bytes() const { return bytes_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 128;

  uintptr_t workspace_;
  size_t bytes_ = 0;
};

// The parameters of the launches for `rows`.
struct Series {
  SharingParams sharing;
  Params wide;
  Params apart;
  size_t workspace_bytes = 0;
};

int32_t series_rows(const AttentionProblem& problem, const SharingPlan& plan) {
  const size_t room = plan.dequantizes ? kUnionBytesBesideCopy : kUnionBytes;
  const auto most = static_cast<int32_t>(room / (problem.keys.columns * sizeof(int32_t)));
  return round_up(ceil_div(problem.rows, ceil_div(problem.rows, most)), plan.wide.group_tokens);
}

Params listed_params(const AttentionProblem& problem, const Pass& pass, Range rows, size_t most_rows, Arrays& arrays) {
  Params params = params_for(problem, pass);
  params.partition = {.rows = rows,
                      .cta_groups = pass.cta_groups,
                      .tile_keys = pass.variant.tile_keys,
                      .group_tokens = pass.group_tokens};
  params.partition.listed_items = arrays.take<WorkItem>(most_rows + 2 * size_t{1} * pass.cta_groups);
  params.partition.listed_partials = arrays.take<RowPartials>(params.partition.combined_rows());
  return params;
}

CacheView bf16_copy(const AttentionProblem& problem, const Layout& layout, Arrays& arrays) {
  const int64_t row_bytes = layout.plain.bytes();
  const int64_t page_bytes = kCopyPageSize * row_bytes;
  const int64_t most_keys = int64_t{problem.batch.requests} * problem.keys.cache.capacity();
  const int64_t pages = std::min<int64_t>(ceil_div(most_keys, kCopyPageSize),
                                          static_cast<int64_t>(kWorkspaceLimit - arrays.bytes()) / page_bytes);
  return {.layout = layout,
          .data = arrays.take<std::byte>(pages * page_bytes),
          .page_stride = page_bytes,
          .row_stride = row_bytes,
          .pages = static_cast<int32_t>(pages),
          .page_size = Divisor(kCopyPageSize)};
}

Series series_for(const AttentionProblem& problem, const SharingPlan& plan, std::byte* workspace, int32_t first_row) {
  const int32_t most_rows = series_rows(problem, plan);
  const Range rows{first_row, std::min(first_row + most_rows, problem.rows)};
  const int64_t columns = problem.keys.columns;
  Arrays arrays(workspace);
  Series series{.sharing = {.problem = problem, .rows = rows, .group_tokens = plan.wide.group_tokens}};
  SharingParams& sharing = series.sharing;
  sharing.wide_cost = plan.wide_cost;
  sharing.apart_cost = plan.apart_cost;
  sharing.unions = {arrays.take<int32_t>(most_rows * columns) - first_row * columns, columns};
  sharing.groups = arrays.take<SharingGroup>(most_rows) - first_row;
  sharing.sharing_rows = arrays.take<SharingRow>(most_rows) - first_row;

  // The two kernels use the same partials, one after the other.
  const size_t q_rows =
      size_t{1} * problem.heads * std::max(plan.wide.cta_groups * plan.wide.group_tokens, plan.apart.cta_groups);
  auto* values = reinterpret_cast<float*>(arrays.take<std::byte>(q_rows * partial_value_bytes(problem)));
  auto* states = arrays.take<SoftmaxState>(q_rows);

  series.wide = listed_params(problem, plan.wide, rows, most_rows, arrays);
  series.wide.partials = {values, states, plan.wide.group_tokens * problem.heads};
  series.wide.sharing_groups = sharing.groups;
  series.wide.reads_keys_once = false;
  KeysView& wide_keys = series.wide.problem.keys;
  wide_keys.indices = {sharing.unions.data, columns};
  series.apart = listed_params(problem, plan.apart, rows, most_rows, arrays);
  series.apart.partials = {values, states, problem.heads};
  if (plan.dequantizes) {
    sharing.copied = arrays.take<CopiedRequest>(problem.batch.requests);
    sharing.copy = bf16_copy(problem, plan.wide_layout, arrays);
    sharing.copy_cost = plan.copy_cost;
    wide_keys.cache = sharing.copy;
    wide_keys.physical = true;
  }
  series.workspace_bytes = arrays.bytes();
  return series;
}

Status run_pass(const Pass& pass, const Params& params, const Launch& launch) {
  SPARSEMLA_TRY(pass.variant.launch(launch, pass.cta_groups * pass.group_ctas, pass.shared_bytes, params));
  return combine_partials(launch, params, 2);  // Most of its warps find nothing to do, so they should be few.
}

}  // namespace

size_t workspace_size(const AttentionProblem& problem, const SharingPlan& plan) {
  return series_for(problem, plan, nullptr, 0).workspace_bytes;
}

Status run(const AttentionProblem& problem, const SharingPlan& plan, const Launch& launch) {
  for (int32_t first = 0; first < problem.rows; first += series_rows(problem, plan)) {
    const Series series = series_for(problem, plan, launch.workspace, first);
    SPARSEMLA_TRY(unite_lists(launch, series.sharing));
    if (plan.dequantizes) SPARSEMLA_TRY(dequantize_keys(launch, series.sharing));
    SPARSEMLA_TRY(list_work(launch, series.sharing, series.wide.partition, series.apart.partition));
    SPARSEMLA_TRY(run_pass(plan.wide, series.wide, launch));
    SPARSEMLA_TRY(run_pass(plan.apart, series.apart, launch));
  }
  return {};
}

}  // namespace sparsemla::gpu::attention
