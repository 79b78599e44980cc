// What a back end offers. A problem reaches it checked, with at least one row, and with enough workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "backends/problems/cache.h"
#include "backends/problems/copy_entries.h"
#include "backends/problems/grouped_attention.h"
#include "backends/problems/indexer.h"
#include "backends/problems/norm_rope.h"
#include "backends/problems/sample.h"
#include "backends/problems/top_k.h"
#include "backends/problems/trees.h"
#include "sparsemla/status.h"

namespace sparsemla {

struct Launch {
  int device = 0;  // For a GPU back end it is the current CUDA device during `run`.
  void* stream = nullptr;
  std::byte* workspace = nullptr;  // 16-byte aligned and dirty.
  size_t workspace_bytes = 0;
};

// The most that an operation asks for, unless the caller forces splits. The nodes of trees come on top.
inline constexpr size_t kWorkspaceLimit = size_t{256} << 20;

// `supports` and `workspace_size` look at shapes alone. Left null, they mean "always" and "none". A refusal says what
// the kernel lacks. Backend::kAuto then asks the device's next back end.
template <class Problem>
struct Kernel {
  Status (*supports)(const Problem&) = nullptr;
  size_t (*workspace_size)(const Problem&, int device) = nullptr;
  Status (*run)(const Problem&, const Launch&) = nullptr;
};

class KernelTable {
 public:
  // An operation that is not listed has a null `run`.
  template <class... Problems>
  explicit KernelTable(const Kernel<Problems>&... kernels) {
    ((std::get<Kernel<Problems>>(kernels_) = kernels), ...);
  }

  // A copy in which these replace the kernels of their operations.
  template <class... Problems>
  KernelTable with(const Kernel<Problems>&... kernels) const {
    KernelTable table = *this;
    ((std::get<Kernel<Problems>>(table.kernels_) = kernels), ...);
    return table;
  }

  template <class Problem>
  const Kernel<Problem>& find() const {
    return std::get<Kernel<Problem>>(kernels_);
  }

 private:
  std::tuple<Kernel<AppendProblem>, Kernel<GatherProblem>, Kernel<AppendPooledProblem>, Kernel<ExpandPoolsProblem>,
             Kernel<QuantizeQueriesProblem>, Kernel<IndexScoresProblem>, Kernel<SelectProblem>,
             Kernel<MergeTopKProblem>, Kernel<TopKProblem>, Kernel<GroupedAttentionProblem>,
             Kernel<MergeAttentionProblem>, Kernel<SampleProblem>, Kernel<TraceTreeProblem>, Kernel<NormRopeProblem>,
             Kernel<CopyEntriesProblem>>
      kernels_;
};

// Each is defined if the build includes that back end.
namespace reference {
const KernelTable& kernels();
}
namespace cpu {
const KernelTable& kernels();
}
namespace gpu::sm80 {
const KernelTable& kernels();
}
namespace gpu::sm90 {
const KernelTable& kernels();
}

}  // namespace sparsemla
