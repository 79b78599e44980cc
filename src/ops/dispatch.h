// The path that every operation takes from its arguments to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/backends.h"
#include "ops/checker.h"

namespace sparsemla::ops {

template <class Args, class Problem>
class Operation {
 public:
  // Checks the arguments and fills in the problem. Returns false if the call has nothing to write.
  using Describe = bool (*)(Checker&, const Args&, Problem&);

  constexpr Operation(const char* name, Describe describe) : name_(name), describe_(describe) {}

  Status run(const Args& args, const Execution& execution) const {
    Checker check(name_, Purpose::kRun);
    plan(check, args, execution.backend, [&](const Kernel<Problem>& kernel, const Problem& problem, size_t bytes) {
      if (!check.workspace(execution, bytes) || !check.no_overlap(execution)) return Status();
      return kernel.run(problem, {.device = check.device().index,
                                  .stream = execution.stream,
                                  .workspace = static_cast<std::byte*>(execution.workspace),
                                  .workspace_bytes = bytes});
    });
    return check.status();
  }

  Status workspace_size(const Args& args, Backend backend, size_t& bytes) const {
    Checker check(name_, Purpose::kShapesOnly);
    bytes = 0;
    plan(check, args, backend, [&](const Kernel<Problem>& /*kernel*/, const Problem& /*problem*/, size_t needed) {
      bytes = needed;
      return Status();
    });
    return check.status();
  }

 private:
  // Calls `use` with the kernel, the problem and its workspace size, if there is work to do.
  template <class Use>
  void plan(Checker& check, const Args& args, Backend backend, const Use& use) const {
    Problem problem;
    BackendChoice choice;
    const bool has_work = describe_(check, args, problem);
    if (!check.ok() || !check.adopt(choose_backend(backend, check.device(), choice)) || !has_work) return;
    check.adopt(on_device(check.device(), [&] {
      const Kernel<Problem>* kernel = find_kernel(check, choice, problem);
      if (kernel == nullptr) return Status();
      return use(*kernel, problem, kernel->workspace_size ? kernel->workspace_size(problem, check.device().index) : 0);
    }));
  }

  static const Kernel<Problem>* find_kernel(Checker& check, const BackendChoice& choice, const Problem& problem) {
    Status first_refusal;
    for (const KernelTable* table : choice.tables) {
      if (table == nullptr || table->find<Problem>().run == nullptr) continue;
      const Kernel<Problem>& kernel = table->find<Problem>();
      const Status verdict = kernel.supports != nullptr ? kernel.supports(problem) : Status();
      if (verdict.ok()) return &kernel;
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
