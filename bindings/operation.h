// What a file in ops/ needs to bind an operation, both for eager calls and for XLA.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <utility>

#include "call.h"
#include "fields.h"
#include "interpreter.h"
#include "shapes.h"
#include "structures.h"
#include "xla/handlers.h"

namespace sparsemla::python {

using nb::handle;

struct Definition {
  const char* name;
  std::function<void(nb::module_&)> define;
  XLA_FFI_Handler* on_cpu;  // Both are null if the operation cannot be traced.
  XLA_FFI_Handler* on_gpu;
};

void add_definition(Definition definition);

enum class Tracing { kAllowed, kForbidden };  // Forbidden to an operation that needs its tensors' values at once.

// A static object of this class adds the function `name` to the extension. It takes the parameters of `read`, which
// are those of its Python namesake, and then `backend` and `workspace`, all by position.
template <class Args, Status (*kRun)(const Args&, const Execution&), Tracing kTracing = Tracing::kAllowed>
class Operation {
 public:
  template <class... Handles>
  Operation(const char* name, Args (*read)(Call&, Handles...)) {
    const auto function = [name, read](Handles... given, handle backend, handle workspace) {
      note_calling_thread();
      const Framework* framework = nullptr;
      try {
        Call call(name, backend, workspace);
        if (kTracing == Tracing::kForbidden) call.forbid_tracing();
        Args args = read(call, given...);
        return call.run(kRun, args);
      } catch (const Intercepted& intercepted) {
        framework = intercepted.framework;
      }
      return framework->dispatch(name, nb::make_tuple(given..., backend, workspace));
    };
    Definition definition{name, [name, function](nb::module_& module) {
                            module.def(name, function, or_none<Handles>()..., or_none<handle>(), or_none<handle>());
                          }};
    if constexpr (kTracing == Tracing::kAllowed) {
      definition.on_cpu = xla::handler<Args, kRun, DeviceKind::kCpu>;
      definition.on_gpu = xla::handler<Args, kRun, DeviceKind::kCuda>;
    }
    add_definition(std::move(definition));
  }

 private:
  // nanobind refuses None by default.
  template <class Parameter>
  static auto or_none() {
    return nb::arg().none();
  }
};

}  // namespace sparsemla::python
