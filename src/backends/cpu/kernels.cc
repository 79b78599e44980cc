#include "backends/cpu/kernels.h"

#include <algorithm>

#include "backends/cpu/arena.h"
#include "backends/cpu/simd/convert.h"
#include "backends/cpu/supports.h"
#include "backends/cpu/threads.h"
#include "backends/reference/kernels.h"
#include "core/status_macros.h"

namespace sparsemla::cpu {
namespace {

// Spreads rows over the threads, `grain` at a time, so that a few light rows wake none.
template <class RunRow>
void for_each_row(int32_t rows, int32_t grain, const RunRow& run_row) {
  parallel_for(ceil_div(rows, grain), [&](int64_t task) {
    const auto first = static_cast<int32_t>(task * grain);
    for (int32_t row = first; row < std::min(first + grain, rows); ++row) run_row(row);
  });
}

template <auto kRunRow, int32_t kGrain, class Problem>
Status by_rows(const Problem& problem, const Launch& /*launch*/) {
  for_each_row(problem.rows, kGrain, [&](int32_t row) { kRunRow(problem, row); });
  return {};
}

void gather_row(const GatherProblem& problem, int32_t row) { reference::gather_row(problem, row, decode_entry); }

// Pools read the tail, so it changes only when all are written.
Status append_pooled(const AppendPooledProblem& problem, const Launch& launch) {
  SPARSEMLA_TRY((by_rows<reference::append_pools_row, 16>(problem, launch)));
  parallel_for(problem.batch.requests,
               [&](int64_t request) { reference::append_tail_request(problem, static_cast<int32_t>(request)); });
  return {};
}

Status copy_entries(const CopyEntriesProblem& problem, const Launch& launch) {
  constexpr int32_t kGrain = 256;
  for (const CopyPass pass : problem.passes()) {
    for_each_row(problem.rows, kGrain,
                 [&](int32_t row) { reference::copy_entry(problem, pass, launch.workspace, row); });
  }
  return {};
}

class MergeTopK {
 public:
  MergeTopK(const MergeTopKProblem& problem, Arena& arena) : problem_(problem) {
    const size_t bytes = reference::merge_top_k_workspace(problem, 0);
    workers_ = scratch_workers(problem.rows, bytes);
    memory_ = arena.take<std::byte>(workers_, static_cast<int64_t>(bytes));
  }

  void run() const {
    parallel_for(problem_.rows, workers_, [&](int64_t row, int worker) {
      reference::merge_top_k_row(problem_, static_cast<int32_t>(row), memory_.row(worker));
    });
  }

 private:
  const MergeTopKProblem& problem_;
  int workers_;
  Matrix<std::byte> memory_;
};

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<AppendProblem>{.run = by_rows<reference::append_row, 16>},
      Kernel<GatherProblem>{.supports = supports, .run = by_rows<gather_row, 128>},
      Kernel<QuantizeQueriesProblem>{.run = by_rows<reference::quantize_queries_row, 1>},
      Kernel<NormRopeProblem>{.run = by_rows<reference::norm_rope_row, 4>},
      Kernel<CopyEntriesProblem>{.workspace_size = copy_entries_workspace, .run = copy_entries},
      Kernel<AppendPooledProblem>{.run = append_pooled},
      Kernel<ExpandPoolsProblem>{.run = by_rows<reference::expand_pools_row, 16>},
      Kernel<MergeAttentionProblem>{.run = by_rows<reference::merge_attention_row, 1>},
      Kernel<TraceTreeProblem>{.run = by_rows<trace_tree_row, 256>},
      kernel_of<MergeTopK, MergeTopKProblem>(),
      index_scores_kernel(),
      select_kernel(),
      top_k_kernel(),
      attention_kernel(),
      sample_kernel(),
  };
  return table;
}

}  // namespace sparsemla::cpu
