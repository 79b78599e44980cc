// Hopper: wgmma, TMA and clusters.
#include "backends/cuda/arch/kernel_table.h"
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/index_scores/job.h"

namespace sparsemla::gpu::sm90 {

struct AttentionTraits;

namespace {

constexpr Arch kArch{
    .has_clusters = true,
    .attention_kernels = attention::find_kernels<AttentionTraits, Format::kBf16, Format::kFp16, Format::kFp8,
                                                 Format::kDeepseekV32, Format::kGlm5Nope, Format::kDeepseekV4>,
    .index_scores = index_scores::sm90::run,
    .score_rows = index_scores::sm90::score_rows,
};

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table = make_kernel_table<kArch>();
  return table;
}

}  // namespace sparsemla::gpu::sm90
