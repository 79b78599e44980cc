// The ways to give up the GIL. Once Python starts to exit, it ends a daemon thread that asks for the GIL by unwinding
// its stack, and our destructors would then free Python objects without it. So such a thread sleeps until the process
// ends, as it does by itself from Python 3.14.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

namespace sparsemla::python {

namespace nb = nanobind;

[[noreturn]] inline void sleep_forever() {
  for (;;) pause();
}

// PyTorch takes the GIL back in destructors, where that unwinding calls std::terminate before it reaches our frames.
// After `prepare_for_exit`, which is for `atexit`, a thread that has been noted sleeps then too.
void note_calling_thread();
void prepare_for_exit();

// Calls a function of Python's C API that may give up the GIL. Those throw nothing, so unwinding means the exit.
template <class Function, class... Arguments>
auto stop_at_exit(Function function, Arguments... arguments) {
  struct Guard {
    ~Guard() {
      if (!returned) sleep_forever();
    }
    bool returned = false;
  } guard;
  const auto result = function(arguments...);
  guard.returned = true;
  return result;
}

// Takes over the result of a function of Python's C API, which is null after an error.
inline nb::object take_result(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// In place of nanobind's call operator, for a function that may run Python code.
template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  const nb::tuple packed = nb::make_tuple(std::forward<Arguments>(arguments)...);
  return take_result(stop_at_exit(PyObject_CallObject, function.ptr(), packed.ptr()));
}

// For a thread without the GIL. Runs the handlers of the signals that have arrived, and throws what one raises, such
// as KeyboardInterrupt. Python runs handlers only on its main thread, so no other waits for the GIL here.
void handle_signals();

// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    stop_at_exit([this] {
      PyEval_RestoreThread(state_);
      return true;
    });
  }

 private:
  PyThreadState* state_;
};

}  // namespace sparsemla::python
