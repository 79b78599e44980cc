// Hopper: wgmma, TMA and clusters.
#include "backends/cuda/arch/kernel_table.h"
#include "backends/cuda/attention/low_latency/plan.h"
#include "backends/cuda/attention/variants_sm90.h"
#include "backends/cuda/index_scores/sm90/index_scores.h"
#include "backends/cuda/sampling/sm90/sample.h"

namespace sparsemla::gpu::sm90 {

struct AttentionTraits;

namespace {

constexpr attention::Kernels kAttention{.variants = attention_variants, .launch_short = low_latency::launch_splits};

constexpr Arch kArch{
    .has_clusters = true,
    .attention = kAttention,
    .index_scores = index_scores,
    .score_rows = score_rows,
    .sample = sample,
};

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table = make_kernel_table<kArch>();
  return table;
}

}  // namespace sparsemla::gpu::sm90
