#include "backends/cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "sparsemla/execution.h"

namespace sparsemla {
namespace {

std::atomic<int> chosen_threads{0};

// A forked child inherits libgomp's record of its threads but not the threads, and would wait for them forever.
// The handler is set at load time, because another library may be the one that starts them.
std::atomic<bool> forked{false};
const bool kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;

thread_local bool inside_parallel_for = false;

}  // namespace

void set_cpu_threads(int threads) { chosen_threads = std::max(threads, 0); }

int cpu_threads() {
  if (forked || !kWatchingForks) return 1;
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
}

namespace cpu {

int max_workers() {
  constexpr int kLeast = 8;  // Lets a small machine be oversubscribed on request.
  static const int workers = std::max(static_cast<int>(std::thread::hardware_concurrency()), kLeast);
  return workers;
}

int available_workers() { return inside_parallel_for ? 1 : std::min(cpu_threads(), max_workers()); }

void threads_detail::run(int64_t tasks, int workers, Task task, const void* body) {
  const auto team = static_cast<int>(std::min<int64_t>(tasks, std::min(workers, available_workers())));
  if (team <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(body, index, 0);
    return;
  }
  std::atomic<int64_t> next{0};
  // libgomp ends the threads that a smaller team leaves out, so all are woken and the spare ones do nothing.
#pragma omp parallel num_threads(available_workers())
  if (const int worker = omp_get_thread_num(); worker < team) {
    inside_parallel_for = true;
    for (int64_t index = next++; index < tasks; index = next++) task(body, index, worker);
    inside_parallel_for = false;
  }
}

}  // namespace cpu
}  // namespace sparsemla
