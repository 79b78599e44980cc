#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"
#include "sparsemla/indexer.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const SelectArgs& args, SelectProblem& problem) {
  Axis rows = Axis::rows();
  problem.scoring = check_index_query(check, args.query, rows);
  problem.k = check.parameter("k", args.k, 0, kMaxColumns);

  check.require(!args.always_select_tail || (args.query.causal && args.expand),
                "always_select_tail needs causal and expand, but ", args.expand ? "causal" : "expand", " is false");
  const int32_t kpool = problem.scoring.kpool.value();
  problem.expand = args.expand && kpool > 1;
  problem.always_select_tail = args.always_select_tail && problem.expand;

  problem.to_slots = args.slots_in.given();
  if (problem.to_slots) {
    problem.slots_in = check_cache(check, "slots_in", args.slots_in);
    check_page_table(check, "slots_in", args.slots_in, problem.scoring.batch, problem.slots_in);
  }

  const Axis columns = expanded_columns(check, problem.k, problem.expand ? kpool : 1, problem.always_select_tail);
  problem.out = check_selection(check, args.out, rows, columns, problem.k);
  return rows.size > 0;
}

constexpr Operation kSelect("select", describe);

}  // namespace
}  // namespace ops

Status select(const SelectArgs& args, const Execution& execution) { return ops::kSelect.run(args, execution); }

Status workspace_size(const SelectArgs& args, Backend backend, size_t& bytes) {
  return ops::kSelect.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
