// The path that every operation takes from its arguments to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/status_macros.h"
#include "ops/backends.h"
#include "ops/checker.h"
#include "ops/profiler_range.h"
#include "ops/trees.h"

namespace sparsemla::ops {

template <class Args, class Problem>
class Operation {
 public:
  // Checks the arguments and fills in the problem. Returns false if the call has nothing to write.
  using Describe = bool (*)(Checker&, const Args&, Problem&);

  constexpr Operation(const char* name, Describe describe) : name_(name), describe_(describe) {}

  Status run(const Args& args, const Execution& execution) const {
    if (current_dry_run != nullptr) return fill_in(*current_dry_run, args, execution.backend);
    Checker check(name_, Purpose::kRun);
    plan(check, args, execution.backend, [&](const Plan& plan) {
      if (!check.workspace(execution, plan.workspace_size()) || !check.no_overlap(execution)) return Status();
      const ProfilerRange range(name_);
      const Launch launch{.device = check.device().index,
                          .stream = execution.stream,
                          .workspace = static_cast<std::byte*>(execution.workspace),
                          .workspace_bytes = plan.kernel_bytes};
      SPARSEMLA_TRY(plan.trees.trace(plan.choice, launch));
      return plan.table.template find<Problem>().run(plan.problem, launch);
    });
    return check.status();
  }

  Status workspace_size(const Args& args, Backend backend, size_t& bytes) const {
    Checker check(name_, Purpose::kShapesOnly);
    bytes = 0;
    plan(check, args, backend, [&](const Plan& plan) {
      bytes = plan.workspace_size();
      return Status();
    });
    return check.status();
  }

 private:
  struct Plan {
    const Problem& problem;
    const BackendChoice& choice;
    const KernelTable& table;
    size_t kernel_bytes;
    Trees trees;

    size_t workspace_size() const { return trees.workspace_size(kernel_bytes); }
  };

  [[gnu::noinline]] Status fill_in(DryRun& found, const Args& args, Backend backend) const {
    Checker check(name_, Purpose::kShapesOnly);
    const KernelTable* table = nullptr;
    const Backend first = plan(check, args, backend, [&](const Plan& plan) {
      table = &plan.table;
      found.workspace_bytes = plan.workspace_size();
      return Status();
    });
    found.backend = table != nullptr ? owner_of(*table) : first;
    return check.status();
  }

  // Calls `use` with the plan, if there is work to do. Returns the back end that is asked first.
  template <class Use>
  Backend plan(Checker& check, const Args& args, Backend backend, const Use& use) const {
    Problem problem;
    BackendChoice choice;
    const bool has_work = describe_(check, args, problem);
    if (!check.ok() || !check.adopt(choose_backend(backend, check.device(), choice)) || !has_work)
      return choice.backend;
    check.adopt(on_device(check.device(), [&] {
      const KernelTable* table = find_table(check, choice, problem);
      if (table == nullptr) return Status();
      const Kernel<Problem>& kernel = table->find<Problem>();
      const size_t bytes = kernel.workspace_size ? kernel.workspace_size(problem, check.device().index) : 0;
      return use(Plan{problem, choice, *table, bytes, Trees(problem)});
    }));
    return choice.backend;
  }

  static const KernelTable* find_table(Checker& check, const BackendChoice& choice, const Problem& problem) {
    Status first_refusal;
    for (const KernelTable* table : choice.tables) {
      if (table == nullptr || table->find<Problem>().run == nullptr) continue;
      const Kernel<Problem>& kernel = table->find<Problem>();
      const Status verdict = kernel.supports != nullptr ? kernel.supports(problem) : Status();
      if (verdict.ok()) return table;
      if (first_refusal.ok()) first_refusal = verdict;
    }
    check.fail(StatusCode::kUnsupported, "the ", backend_name(choice.backend),
               " back end cannot do this: ", first_refusal.ok() ? "it has no such kernel" : first_refusal.message());
    return nullptr;
  }

  const char* name_;
  Describe describe_;
};

}  // namespace sparsemla::ops
