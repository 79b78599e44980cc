#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"
#include "sparsemla/indexer.h"

namespace sparsemla {
namespace ops {
namespace {

void describe_ranking(Checker& check, const SelectArgs& args, SelectProblem& problem) {
  problem.k = check.parameter("k", args.k, 0, kMaxColumns);
  problem.block = check.parameter("block", args.block, 1, kMaxColumns);
  problem.first = check.parameter("first", args.first, 0, kMaxColumns);
  problem.last = check.parameter("last", args.last, 0, kMaxColumns);
  check.require(problem.first + problem.last <= problem.k, "first is ", problem.first, " and last is ", problem.last,
                ", but both count towards k, which is ", problem.k);
  problem.entries.k = check.parameter("entry_k", args.entry_k.value_or(0), 0, kMaxColumns);
  check.require(!args.entry_k || problem.block > 1, "entry_k is given, but block is 1, so k counts entries already");
  check.require(args.entry_k || !args.entries_out.indices.given(), "entries_out is given, but entry_k is not");
  if (problem.block == 1 || args.entry_k) return;
  check.require(!args.always_select_tail && !args.slots_in.given(),
                args.always_select_tail ? "always_select_tail" : "slots_in", " is for entries, but block is ",
                problem.block, " and there is no entry_k");
}

SelectionView check_results(Checker& check, const Name& name, const Selection& out, Axis& rows,
                            const SelectProblem& problem, const Choice& choice) {
  const bool expands = problem.expand && choice.block == 1;
  const Axis columns = expanded_columns(check, choice.k, expands ? problem.scoring.kpool.value() : 1,
                                        expands && problem.always_select_tail);
  return check_selection(check, name, out, rows, problem.options, columns, choice.k);
}

bool describe(Checker& check, const SelectArgs& args, SelectProblem& problem) {
  Axis rows = Axis::rows();
  problem.scoring = check_index_query(check, args.query, rows);
  problem.options = check_scoring_options(check, args.query, rows, problem.scoring.heads);
  describe_ranking(check, args, problem);

  check.require(!args.always_select_tail || (args.query.causal && args.expand),
                "always_select_tail needs causal and expand, but ", args.expand ? "causal" : "expand", " is false");
  problem.expand = args.expand && problem.scoring.kpool.value() > 1;
  problem.always_select_tail = args.always_select_tail && problem.expand;

  problem.to_slots = args.slots_in.given();
  if (problem.to_slots) {
    problem.slots_in = check_cache(check, "slots_in", args.slots_in);
    check_page_table(check, "slots_in", args.slots_in, problem.scoring.batch, problem.slots_in);
  }

  problem.out = check_results(check, "out", args.out, rows, problem, problem.choice());
  if (args.entry_k) {
    problem.entries.out = check_results(check, "entries_out", args.entries_out, rows, problem, problem.entries);
  }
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
