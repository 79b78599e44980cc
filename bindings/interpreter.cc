#include "interpreter.h"

#include <sys/syscall.h>

#include <exception>
#include <thread>

namespace sparsemla::python {
namespace {

thread_local bool has_called = false;
std::thread::id exiting_thread;
std::terminate_handler earlier_handler = nullptr;

void on_terminate() {
  const bool ended_by_python = has_called && std::this_thread::get_id() != exiting_thread && Py_IsInitialized() == 0 &&
                               !std::current_exception();
  if (ended_by_python) sleep_forever();
  earlier_handler();
}

}  // namespace

void note_calling_thread() { has_called = true; }

void handle_signals() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void prepare_for_exit() {
  exiting_thread = std::this_thread::get_id();
  if (earlier_handler == nullptr) earlier_handler = std::set_terminate(on_terminate);
}

}  // namespace sparsemla::python
