// The back end's one way to use several threads.
#pragma once

#include <cstdint>

namespace sparsemla::cpu {

// The most threads that a call uses, whatever set_cpu_threads says. It never changes, so workspaces are sized by it.
int max_workers();

// How many threads a parallel_for would get here: 1 inside another one.
int available_workers();

namespace threads_detail {
using Task = void (*)(const void* body, int64_t task, int worker);
void run(int64_t tasks, int workers, Task task, const void* body);
}  // namespace threads_detail

// Calls body(task, worker) for each task in [0, tasks), in any order. Calls that overlap have different workers, all
// below both `workers` and `tasks`. It polls the InterruptScope between tasks, and a long task may poll too.
// The body must throw nothing else.
template <class Body>
void parallel_for(int64_t tasks, int workers, const Body& body) {
  const auto task = [](const void* erased, int64_t index, int worker) {
    (*static_cast<const Body*>(erased))(index, worker);
  };
  threads_detail::run(tasks, workers, task, &body);
}

// Calls body(task), for a body that needs no scratch memory of its own.
template <class Body>
void parallel_for(int64_t tasks, const Body& body) {
  parallel_for(tasks, max_workers(), [&](int64_t task, int /*worker*/) { body(task); });
}

}  // namespace sparsemla::cpu
