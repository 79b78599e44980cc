#include "sparsemla/norm_rope.h"

#include "ops/dispatch.h"
#include "ops/norm_rope_checks.h"

namespace sparsemla {
namespace ops {
namespace {

// In place, the channels that neither the norm nor the rotation reaches need not be moved.
void narrow_to_changed_channels(NormRopeProblem& problem) {
  auto& [norm, rotation] = problem.norm_rope;
  const Range changed = norm.channels.hull(rotation.channels);
  for (Range* range : {&norm.channels, &rotation.channels}) {
    if (!range->empty()) *range = {range->begin - changed.begin, range->end - changed.begin};
  }
  problem.out.data += changed.begin * size_of(problem.out.dtype);
  problem.x = problem.out;
  problem.width = changed.size();
}

bool describe(Checker& check, const NormRopeArgs& args, NormRopeProblem& problem) {
  Axis rows = Axis::rows();
  Axis heads = Axis::heads();
  Axis width{"width", kMaxNormRopeWidth, kChannelStep};
  const bool has_heads = args.x.rank != 2;
  const Axes with_heads{rows, heads, width};
  const Axes without_heads{rows, width};
  const Axes axes = has_heads ? with_heads : without_heads;
  problem.x = check.input("x", args.x, kFloats, axes, kVectorAlignment).any_rows();
  check.require(width.size % kChannelStep == 0, "x has width ", width.size, ", but needs a multiple of ", kChannelStep);
  problem.rows = rows.size;
  problem.heads = has_heads ? heads.size : 1;
  problem.width = width.size;

  problem.norm_rope = check_norm_rope(check, args.norm, args.rotation, args.batch, rows, width.size);
  check.require(problem.norm_rope.given(), "norm or rotation is required");
  problem.batch = check_batch_of_rotation(check, args.batch, problem.norm_rope.rotation);

  if (!check.ok() || !same_elements(args.x, args.out)) {
    problem.out = check.output("out", args.out, args.x.dtype, axes, kVectorAlignment).any_rows();
    return problem.rows > 0;
  }
  check.mark_written(args.x);
  problem.out = problem.x;
  if (problem.rows > 0) narrow_to_changed_channels(problem);
  return problem.rows > 0;
}

constexpr Operation kNormRope("norm_rope", describe);

}  // namespace
}  // namespace ops

Status norm_rope(const NormRopeArgs& args, const Execution& execution) { return ops::kNormRope.run(args, execution); }

}  // namespace sparsemla
