// A GPU generation, as the operations see it. Each has a folder beside this file, and a row in ops/backends.cc.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/index_scores/score_rows.h"

namespace sparsemla::gpu {

namespace attention {
struct LayoutKernels;
}

struct Arch {
  // Without clusters, a generation also keeps to the 99 KiB of shared memory that every GPU from sm_80 on has.
  bool has_clusters;

  // The kernels that are compiled for each generation apart.
  const attention::LayoutKernels* (*attention_kernels)(const Layout&);  // Null for a layout that it has none for.
  index_scores::LaunchScores launch_scores;
  ScoreRows score_rows{launch_scores};
};

}  // namespace sparsemla::gpu
