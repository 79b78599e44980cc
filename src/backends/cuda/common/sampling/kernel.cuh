// The sampling kernel: a team of blocks for each row. docs/kernels/sampling.md explains it.
#pragma once

#include <cstdint>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/sampling/search.cuh"
#include "backends/problems/sample.h"

namespace sparsemla::gpu::sampling {

__device__ __forceinline__ Window all_candidates() {
  const Storage& shared = storage();
  const uint32_t end = (shared.part.last_tile_of_row + 1) * kTileSize;
  return {place_of(key_of(shared.survey.best), 0), place_of(key_of(shared.survey.worst), end - 1)};
}

__device__ __forceinline__ Window above_min_p() {
  const Survey& survey = storage().survey;
  const float floor = fmaxf(__fadd_ru(survey.best, -storage().filters.min_p_depth), survey.worst);
  return all_candidates().up_to(place_of(key_of(floor), kLastPosition));
}

// What top_k chooses from. Where min_p comes before top_p it may as well come before top_k.
__device__ __forceinline__ Window contenders() {
  return storage().filters.rule == SampleRule::kMinPFirst ? above_min_p() : all_candidates();
}

// Each stage looks for one place, and all but the last may be skipped.
enum Stage {
  kBound,  // The k-th best segment. Each of the k holds a logit, so nothing after it counts.
  kTopK,   // The k-th contender.
  kTopP,   // The end of the nucleus.
  kDraw,   // The token, in the same search as kTopP.
};

// The search of a stage before kDraw, given what the stages so far have kept.
template <class T>
__device__ __forceinline__ Search search_of(Stage stage, Members kept, int32_t vocabulary) {
  const Survey& survey = storage().survey;
  const Filters& filters = storage().filters;
  if (stage == kBound) return {list_segments(), Weigher::counting(), 0.0F};
  const int32_t k = filters.top_k;
  if (kept.listed == 0 && k != 0 && k <= (stage == kTopK ? segment_count() : kListCapacity))
    kept = gather_row<T>(kept.window);
  if (stage == kTopK) {
    // In a shuffled row about ln(tiles) logits a tile are above the worst tile's best.
    return {kept, Weigher::counting(), k / 4 <= storage().part.last_tile_of_row ? survey.worst_tile_best : -kInfinity};
  }
  return {kept, Weigher::softmax(survey.best, filters.temperature, vocabulary), survey.best - filters.search_depth};
}

struct Nucleus {
  Mass available;  // What top_k and min_p leave.
  Mass needed;     // top_p * Z.
};

template <class T>
__device__ __forceinline__ Nucleus weigh_nucleus() {
  const Filters& filters = storage().filters;
  Mass mass = total_mass();
  if (!filters.has_top_p) return {mass, mass};
  const bool of_whole_row = filters.rule == SampleRule::kJoint && filters.top_k != 0;
  const Mass needed = share_of(of_whole_row ? weigh_row<T>(all_candidates()) : mass, filters.top_p);
  if (above_min_p().last < storage().search.members.window.last) mass = weigh_row<T>(above_min_p());
  return {mass, needed};
}

// For a row with candidates. The stages share one loop so that the code of a search is there only once.
template <class T>
__device__ __forceinline__ Place choose(int32_t vocabulary) {
  const Filters& filters = storage().filters;
  const Members& searched = storage().search.members;
  Members kept = {contenders(), 0};
  Mass kept_mass = 0;
  Stage stage = filters.top_k == 0 ? kTopP : filters.top_k <= segment_count() ? kBound : kTopK;
#pragma unroll 1
  for (;; stage = static_cast<Stage>(stage + 1)) {
    if (stage != kDraw) start_search<T>(search_of<T>(stage, kept, vocabulary));
    Mass target = 0;
    if (stage == kTopP) {
      const Nucleus nucleus = weigh_nucleus<T>();
      kept_mass = nucleus.available;
      if (nucleus.needed < nucleus.available)
        target = nucleus.needed;
      else
        stage = kDraw;
    }
    if (stage == kDraw) target = share_of(kept_mass, filters.draw);
    if (stage <= kTopK)
      target = min_of<Mass>(filters.top_k, searched.listed != 0 ? searched.listed : storage().root.total());

    const Found found = find<T>(target);
    if (stage == kDraw || (stage == kTopK && filters.top_k == 1)) return found.place;
    kept = stage == kBound ? Members{contenders().up_to(found.place), 0}
                           : Members{searched.window.up_to(found.place), searched.listed};
    kept_mass = target + found.excess;
  }
}

// `Target` only tells the back ends' kernels apart.
template <class Target, class T>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    sample_kernel(const __grid_constant__ SampleProblem problem, const Split split) {
  Storage& shared = storage();
  const Team team = Team::of_cluster();
  const auto row = static_cast<int32_t>(blockIdx.x / team.size);
  const T* logits = reinterpret_cast<const T*>(problem.logits.row(row));
  const RowPart part = part_of_row(logits, problem.vocabulary, split, team);
  if (threadIdx.x == 0) shared.part = part;
#pragma unroll 1
  for (int i = threadIdx.x; i < split.segments_per_block; i += kThreads) shared.segment_keys[i] = key_of(-kInfinity);
  __syncthreads();

  wait_for_earlier_kernels();
  let_next_kernel_start();
  start_stashing<T>(part);
  if (threadIdx.x == kThreads / 2) shared.filters = Filters::of(problem, row);
  copy_edge_tiles(part, logits, problem.vocabulary);
  const Survey survey = survey_row<T>(team);
  if (threadIdx.x == 0) shared.survey = survey;
  __syncthreads();

  const bool valid = survey.best != -kInfinity;
  const uint32_t token = valid ? position_at(choose<T>(problem.vocabulary)) - shared.part.first_position : 0;
  if (!valid) team.sync_shared();  // No block may leave while another reads its survey. A search ends with a barrier.
  if (threadIdx.x == 0 && team.rank == 0) {
    problem.out_tokens[row] = static_cast<int32_t>(token);
    problem.out_valid[row] = valid ? 1 : 0;
  }
}

}  // namespace sparsemla::gpu::sampling
