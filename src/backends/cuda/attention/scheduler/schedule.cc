#include "backends/cuda/attention/scheduler/schedule.h"

#include <algorithm>
#include <cmath>

#include "backends/cuda/attention/layouts.h"

namespace sparsemla::gpu::attention {
namespace {

// With batch_invariant a row's splits follow from its own length alone.
constexpr int kInvariantSplits = 32;
constexpr int kInvariantSplitKeys = 512;

// Dense lists up to this long are too alike for a plan to pay.
constexpr int32_t kShortList = 2048;
constexpr int32_t kMostPlannedRows = 1 << 20;
constexpr int kLeastBalancedSplits = 8;
constexpr int kMostGroupCtas = 4;
constexpr int32_t kManyTokens = 256;

// The cost model, fitted on an H200.
constexpr float kMemoryBytesPerMicrosecond = 3.9e6F;
constexpr float kL2BytesPerMicrosecond = 5.5e6F;
constexpr float kItemMicroseconds = 2.0F;
constexpr float kItemQRowMicroseconds = 0.08F;
constexpr int kTokensATile = 4;  // The producers look at each token of a group in turn.
constexpr float kCombineMicroseconds = 2.0F;

constexpr masks::MaskView kNoMask;
constexpr size_t kQRowBytes = kMlaHead.value_width * sizeof(float);

float item_microseconds(const Variant& variant) {
  return kItemMicroseconds + kItemQRowMicroseconds * static_cast<float>(variant.q_rows);
}

int32_t longest_list(const KeysView& keys, const masks::MaskView& mask) {
  if (!keys.given) return 0;
  if (keys.sparse) return keys.columns;
  return std::min(keys.cache.capacity(), mask.widest_range());
}

int32_t most_tiles(const AttentionProblem& problem, const masks::MaskView& mask, int32_t tile_keys) {
  return ceil_div(longest_list(problem.keys, mask), tile_keys) +
         ceil_div(longest_list(problem.extra, kNoMask), tile_keys);
}

// One kernel reads one layout. An invariant row is packed one list at a time.
bool needs_two_passes(const AttentionProblem& problem) {
  const CacheView& main = problem.keys.cache;
  const CacheView& extra = problem.extra.cache;
  return problem.extra.given &&
         (main.layout != extra.layout || main.whole_cache_scale != extra.whole_cache_scale || problem.batch_invariant);
}

bool can_group_tokens(const AttentionProblem& problem) { return !problem.keys.sparse && !problem.extra.given; }

bool wants_balance(const AttentionProblem& problem) {
  if (problem.splits > 0 || problem.batch_invariant || problem.rows == 1 || problem.rows > kMostPlannedRows)
    return false;
  if (can_group_tokens(problem) && problem.rows > problem.batch.requests) return true;
  const auto is_long = [](const KeysView& keys, const masks::MaskView& mask) {
    return !keys.sparse && longest_list(keys, mask) > kShortList;
  };
  return is_long(problem.keys, problem.mask) || is_long(problem.extra, kNoMask);
}

// Has no key stages if the variant does not fit. Only the narrowest may make do with one.
Pass fit(const AttentionProblem& problem, const Variant& variant, bool narrowest, int sm_count) {
  Pass pass{.variant = variant};
  const Segment& plain = problem.keys.cache.layout.plain;
  if (variant.q_rows == 0 || (!variant.converts_queries && problem.dtype != plain.dtype)) return pass;
  pass.two_term_queries = problem.dtype == DType::kFloat16 && plain.channels > 0 && plain.dtype == DType::kBFloat16;
  const int fixed_bytes = variant.fixed_bytes + (pass.two_term_queries ? variant.second_term_bytes : 0);
  const int half_bytes = variant.stage_bytes / 2;
  const int halves = std::min((variant.shared_limit - fixed_bytes) / half_bytes, 2 * kMaxKeyStages);
  if (halves >= (narrowest ? 2 : 4)) pass.half_stages = variant.halves_stages ? halves : halves / 2 * 2;
  pass.shared_bytes = fixed_bytes + pass.half_stages * half_bytes;
  pass.set_cta_group(problem.heads, sm_count);
  return pass;
}

// A CTA's ring takes its partner's accumulators, so it can have only one item.
bool can_pair(const AttentionProblem& problem, const Pass& pass) {
  return pass.variant.combines_in_cluster && pass.splits == 2 && pass.group_ctas == 1 &&
         problem.rows <= pass.cta_groups / 2 && !problem.batch_invariant;
}

class PassChooser {
 public:
  PassChooser(const AttentionProblem& problem, FindVariants find_variants, int sm_count)
      : problem_(problem), multiprocessors_(sm_count) {
    for (const Variant& variant : find_variants(kLayouts.find(problem.keys.cache.layout))) {
      const Pass pass = fit(problem, variant, count_ == 0, sm_count);
      if (pass.half_stages > 0) fitting_[count_++] = pass;
    }
  }

  Pass balanced() const {
    const int64_t requests = std::max(problem_.batch.requests, 1);
    const auto usual_tokens = static_cast<int32_t>(ceil_div<int64_t>(problem_.rows, requests));
    const int tokens = can_group_tokens(problem_) ? std::min(usual_tokens, kMaxGroupTokens) : 1;
    Pass pass = narrowest_for(tokens * problem_.heads);
    pass.item_tiles = static_cast<int>(std::lround(item_microseconds(pass.variant) / pass.variant.tile_microseconds));
    if (!can_group_tokens(problem_)) return pass;
    pass.group_tokens = std::clamp(pass.variant.q_rows / problem_.heads, 1, kMaxGroupTokens);
    // CTAs that walk the same keys together fetch them from memory once, but idle on a group that is not full.
    while (2 * pass.group_tokens <= kMaxGroupTokens && 2 * pass.group_ctas <= kMostGroupCtas &&
           (usual_tokens >= kManyTokens || problem_.rows % (2 * pass.group_tokens * requests) == 0)) {
      pass.group_tokens *= 2;
      pass.set_cta_group(pass.group_tokens * problem_.heads, multiprocessors_);
    }
    pass.item_tiles += pass.group_tokens / kTokensATile;
    return pass;
  }

  Pass invariant() const {
    Pass pass = narrowest_for(problem_.heads);
    pass.packs_keys = problem_.keys.sparse || !problem_.mask.is_interval();
    if (problem_.splits > 0) {
      pass.splits = problem_.splits;
    } else {
      pass.least_split_tiles = kInvariantSplitKeys / pass.variant.tile_keys;
      pass.splits =
          std::clamp(ceil_div(most_tiles(problem_, problem_.mask, pass.variant.tile_keys), pass.least_split_tiles), 1,
                     kInvariantSplits);
    }
    return pass;
  }

  Pass fastest_even() const {
    Pass best = fitting_[0];
    float best_time = kInfinity;
    for (int i = 0; i < count_ && (i == 0 || fitting_[i - 1].variant.q_rows < problem_.heads); ++i) {
      Pass pass = fitting_[i];
      const int32_t tiles = std::max(most_tiles(problem_, problem_.mask, pass.variant.tile_keys), 1);
      const auto consider = [&](int splits) {
        pass.splits = splits;
        const float time = microseconds(pass, tiles);
        if (time < best_time) {
          best = pass;
          best_time = time;
        }
      };
      if (problem_.splits > 0) {
        consider(problem_.splits);
        continue;
      }
      consider(1);
      // Only the most splits that fit in a whole number of rounds can win.
      for (int waves = 1; waves <= 4; ++waves) {
        const int splits = std::clamp(waves * pass.cta_groups / problem_.rows, 1, tiles);
        consider(ceil_div(tiles, ceil_div(tiles, splits)));
      }
    }
    return best;
  }

 private:
  Pass narrowest_for(int q_rows) const {
    int index = 0;
    while (index + 1 < count_ && fitting_[index].variant.q_rows < q_rows) ++index;
    return fitting_[index];
  }

  float microseconds(const Pass& pass, int32_t tiles) const {
    const Variant& variant = pass.variant;
    const int64_t items = int64_t{problem_.rows} * pass.splits;
    const auto waves = static_cast<float>(ceil_div(items, pass.cta_groups));
    const auto bytes_in_step = static_cast<float>(std::min<int64_t>(items, pass.cta_groups) * variant.stage_bytes);
    const float tile = std::max({variant.tile_microseconds, bytes_in_step / kMemoryBytesPerMicrosecond,
                                 bytes_in_step * static_cast<float>(pass.group_ctas) / kL2BytesPerMicrosecond});
    const float time = waves * (item_microseconds(variant) + tile * static_cast<float>(ceil_div(tiles, pass.splits)));
    if (pass.splits == 1) return time;
    if (can_pair(problem_, pass)) return time + kCombineMicroseconds;
    return time + kCombineMicroseconds +
           static_cast<float>(2 * items * problem_.heads * kQRowBytes) / kL2BytesPerMicrosecond;
  }

  const AttentionProblem& problem_;
  int multiprocessors_;
  std::array<Pass, std::tuple_size_v<Variants>> fitting_{};
  int count_ = 0;
};

// The mask is left aside: the tokens of a group may see more keys together than one does.
int32_t outer_acc_floats(const AttentionProblem& problem, const Pass& pass) {
  const Variant& variant = pass.variant;
  if (ceil_div(most_tiles(problem, kNoMask, variant.tile_keys), pass.splits) <= kFlushKeys / variant.tile_keys)
    return 0;
  return (kOuterRowSums + variant.thread_accs) * kAccThreads;
}

void map_workspace(const AttentionProblem& problem, Schedule& schedule) {
  const Pass& pass = schedule.passes[0];
  const size_t rows = schedule.launch_rows;
  const size_t partials =
      schedule.balanced ? WorkPartition::balanced_partials(pass.cta_groups) : rows * schedule.row_partials;
  const size_t q_rows = partials * pass.group_tokens * problem.heads;
  WorkspaceMap& map = schedule.workspace;
  map.states = q_rows * kQRowBytes;
  map.planned_rows = map.states + q_rows * sizeof(SoftmaxState);
  map.planned_cta_groups = map.planned_rows + (schedule.balanced ? rows * sizeof(PlannedRow) : 0);
  map.packed_indices = map.planned_cta_groups + (schedule.balanced ? pass.cta_groups * sizeof(PlannedCtaGroup) : 0);
  map.packed_lengths = map.packed_indices + rows * schedule.packed_columns * sizeof(int32_t);
  map.outer_acc = round_up(map.packed_lengths + (schedule.packed_columns > 0 ? rows * sizeof(int32_t) : 0), 16);
  const auto outer_acc_bytes = [](const Pass& pass) {
    return sizeof(float) * pass.outer_acc_floats * pass.cta_groups * pass.group_ctas;
  };
  map.bytes = map.outer_acc + std::max(outer_acc_bytes(pass), outer_acc_bytes(schedule.passes[1]));
}

void size_launches(const AttentionProblem& problem, Schedule& schedule) {
  schedule.launch_rows = 1;
  map_workspace(problem, schedule);
  const size_t row_bytes = schedule.workspace.outer_acc;
  const size_t room = kWorkspaceLimit - (schedule.workspace.bytes - row_bytes);
  const bool all_at_once = schedule.balanced || row_bytes == 0;
  const size_t fitting_rows = all_at_once ? problem.rows : std::clamp<size_t>(room / row_bytes, 1, problem.rows);
  schedule.launch_rows = static_cast<int32_t>(fitting_rows);
  map_workspace(problem, schedule);
}

}  // namespace

AttentionProblem problem_of_pass(const AttentionProblem& problem, int pass_count, int pass) {
  AttentionProblem subproblem = problem;
  if (pass_count == 1) return subproblem;
  subproblem.extra = KeysView();
  if (pass == 1) {
    subproblem.keys = problem.extra;
    subproblem.mask = kNoMask;
  }
  return subproblem;
}

Schedule make_schedule(const AttentionProblem& problem, FindVariants find_variants, int sm_count) {
  Schedule schedule;
  schedule.pass_count = needs_two_passes(problem) ? 2 : 1;
  schedule.balanced = schedule.pass_count == 1 && wants_balance(problem);
  for (int index = 0; index < schedule.pass_count; ++index) {
    const AttentionProblem subproblem = problem_of_pass(problem, schedule.pass_count, index);
    const PassChooser chooser(subproblem, find_variants, sm_count);
    Pass& pass = schedule.passes[index];
    pass = schedule.balanced         ? chooser.balanced()
           : problem.batch_invariant ? chooser.invariant()
                                     : chooser.fastest_even();
    pass.outer_acc_floats = outer_acc_floats(subproblem, pass);
    schedule.row_partials += pass.splits;
    if (pass.packs_keys)
      schedule.packed_columns = std::max({schedule.packed_columns, longest_list(subproblem.keys, subproblem.mask), 1});
  }
  Pass& first = schedule.passes[0];
  first.paired = schedule.pass_count == 1 && can_pair(problem, first);
  if (first.paired || (schedule.row_partials == 1 && !problem.batch_invariant)) schedule.row_partials = 0;

  // Balanced rows are usually cut in two at most, but one long row among short ones has a split from every CTA group.
  // That matters less where CTA groups are few.
  const int least_splits = first.group_ctas > 1 ? 2 : kLeastBalancedSplits;
  schedule.usual_splits = schedule.balanced
                              ? std::max(first.cta_groups / ceil_div(problem.rows, first.group_tokens), least_splits)
                              : schedule.row_partials;
  size_launches(problem, schedule);
  return schedule;
}

}  // namespace sparsemla::gpu::attention
