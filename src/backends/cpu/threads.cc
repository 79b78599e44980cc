// OpenMP gives only the default thread count, so that OMP_NUM_THREADS and torch.set_num_threads apply. Its own threads
// do not suit: a parallel region waits for each of them to be scheduled, which is slow on busy cores, and forever in
// a forked child.
#include "backends/cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <memory>
#include <thread>

#include "backends/interruption.h"
#include "sparsemla/execution.h"

namespace sparsemla {
namespace {

std::atomic<int> chosen_threads{0};

thread_local bool inside_parallel_for = false;

// What OpenMP would say, on a machine that has none.
int threads_without_openmp() {
  static const int threads = [] {
    const char* text = std::getenv("OMP_NUM_THREADS");
    const long asked = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
    if (asked > 0 && asked <= INT32_MAX) return static_cast<int>(asked);
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : cpu::max_workers();
  }();
  return threads;
}

// OpenMP is not linked, since a machine may lack it, and a copy inside a wheel would not be the one that PyTorch sets.
int default_threads() {
  static const auto ask = [] {
    constexpr const char* kName = "omp_get_max_threads";
    void* found = dlsym(RTLD_DEFAULT, kName);
    if (void* library = found == nullptr ? dlopen("libgomp.so.1", RTLD_LAZY) : nullptr) found = dlsym(library, kName);
    return found != nullptr ? reinterpret_cast<int (*)()>(found) : threads_without_openmp;
  }();
  return ask();
}

// Spins briefly before it sleeps. std::counting_semaphore yields instead, which costs a time slice on a busy core.
class Semaphore {
 public:
  Semaphore() { sem_init(&count_, 0, 0); }

  void release() { sem_post(&count_); }
  bool try_acquire() { return sem_trywait(&count_) == 0; }

  void acquire() {
    if (spin()) return;
    while (sem_wait(&count_) != 0) continue;  // A signal interrupted it.
  }

  void acquire_polling() {
    if (spin()) return;
    for (;; InterruptScope::poll()) {
      const std::chrono::nanoseconds end =
          std::chrono::system_clock::now().time_since_epoch() + InterruptScope::kInterval;
      const auto seconds = std::chrono::floor<std::chrono::seconds>(end);
      const timespec deadline{.tv_sec = seconds.count(), .tv_nsec = (end - seconds).count()};
      if (sem_timedwait(&count_, &deadline) == 0) return;
    }
  }

 private:
  bool spin() {
    constexpr std::chrono::microseconds kSpin{50};  // Bridges the gap between two loops of one call.
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (std::chrono::steady_clock::now() < deadline) {
      if (try_acquire()) return true;
    }
    return false;
  }

  sem_t count_;
};

struct Loop {
  void work() {
    const int worker = next_worker++;
    struct Inside {
      Inside() { inside_parallel_for = true; }
      ~Inside() { inside_parallel_for = false; }
    } const inside;
    for (int64_t index = next_task++; index < tasks; index = next_task++) {
      InterruptScope::poll();
      task(body, index, worker);
    }
  }

  // Another thread's share, which ends early if the caller is interrupted.
  void help() {
    struct Abandoned : std::exception {};
    const auto check = [this] {
      if (abandoned) throw Abandoned();
    };
    const InterruptScope scope(&check);
    std::fesetenv(&arithmetic);
    try {
      work();
    } catch (const Abandoned&) {
      return;
    }
  }

  void abandon() {
    next_task = tasks;
    abandoned = true;
  }

  int64_t tasks;
  cpu::threads_detail::Task task;
  const void* body;
  std::fenv_t arithmetic{};  // The caller's, so that a task's result does not depend on who runs it.
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_worker{0};
  std::atomic<bool> abandoned{false};
};

// The caller invites helpers and starts on the tasks at once. When none is left it withdraws the invitations that are
// still open, so it never waits for a thread that has not started. The threads last as long as the process.
class Pool {
 public:
  // Returns false, having done nothing, if another caller has the pool.
  bool try_run(Loop& loop, int helpers) {
    if (taken_.test_and_set(std::memory_order_acquire)) return false;
    while (threads_ < helpers && start_thread()) ++threads_;
    helpers = std::min(helpers, threads_);
    std::fegetenv(&loop.arithmetic);
    loop_ = &loop;
    for (int helper = 0; helper < helpers; ++helper) invitations_.release();
    try {
      loop.work();
      finish(helpers, &Semaphore::acquire_polling);
    } catch (...) {
      loop.abandon();
      finish(helpers, &Semaphore::acquire);  // They use the caller's stack and workspace.
      throw;
    }
    return true;
  }

 private:
  // Counts `helpers` down to 0, and gives up the pool.
  void finish(int& helpers, void (Semaphore::*wait)()) {
    while (helpers > 0 && invitations_.try_acquire()) --helpers;
    for (; helpers > 0; --helpers) (finished_.*wait)();
    taken_.clear(std::memory_order_release);
  }

  // std::thread would allocate, and throw if the process may have no more threads.
  bool start_thread() {
    pthread_t thread{};
    const auto entry = [](void* pool) -> void* { static_cast<Pool*>(pool)->help(); };
    return pthread_create(&thread, nullptr, entry, this) == 0 && pthread_detach(thread) == 0;
  }

  [[noreturn]] void help() {
    for (;;) {
      invitations_.acquire();
      loop_->help();
      finished_.release();
    }
  }

  std::atomic_flag taken_;
  int threads_ = 0;
  Loop* loop_ = nullptr;
  Semaphore invitations_;
  Semaphore finished_;
};

// A forked child has none of the threads, so it starts with a new pool.
Pool& pool() {
  static Pool pool;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { std::construct_at(&pool); });
  return pool;
}

}  // namespace

void set_cpu_threads(int threads) { chosen_threads = std::max(threads, 0); }

int cpu_threads() {
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : default_threads();
}

namespace cpu {

int max_workers() {
  constexpr int kLeast = 8;  // Lets a small machine be oversubscribed on request.
  static const int workers = std::max(static_cast<int>(std::thread::hardware_concurrency()), kLeast);
  return workers;
}

int available_workers() { return inside_parallel_for ? 1 : std::min(cpu_threads(), max_workers()); }

void threads_detail::run(int64_t tasks, int workers, Task task, const void* body) {
  if (const auto team = std::min<int64_t>(tasks, std::min(workers, available_workers())); team > 1) {
    Loop loop{tasks, task, body};
    if (pool().try_run(loop, static_cast<int>(team) - 1)) return;
    return loop.work();
  }
  for (int64_t index = 0; index < tasks; ++index) {
    InterruptScope::poll();
    task(body, index, 0);
  }
}

}  // namespace cpu
}  // namespace sparsemla
