// Sparse prefill in the wide kernel: neighbouring tokens share the union of their keys, and FP8 keys are dequantised
// once. The device decides where that pays, and leaves the other rows to their usual kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/scheduler/schedule.h"
#include "backends/cuda/attention/sharing/params.h"

namespace sparsemla::gpu::attention {

struct SharingPlan {
  Pass wide;
  Layout wide_layout;
  bool dequantizes = false;
  Pass apart;  // For the rows that the wide kernel does not take.
  ItemCost wide_cost;
  ItemCost apart_cost;
  float copy_cost = 0.0F;
};

size_t workspace_size(const AttentionProblem& problem, const SharingPlan& plan);
Status run(const AttentionProblem& problem, const SharingPlan& plan, const Launch& launch);

// The steps, in order.

// Forms the token groups and their unions.
Status unite_lists(const Launch& launch, const SharingParams& params);

// Chooses the requests to copy, and copies them.
Status dequantize_keys(const Launch& launch, const SharingParams& params);

// Fills in the lists of the wide kernel's partition, and of the other kernel's.
Status list_work(const Launch& launch, const SharingParams& params, const WorkPartition& wide,
                 const WorkPartition& apart);

}  // namespace sparsemla::gpu::attention
