#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "definitions.h"
#include "interpreter.h"
#include "shapes.h"
#include "structures.h"

namespace sparsemla::python {
namespace {

bool runs_on_some_gpu(Backend backend) {
  constexpr int kMostGpus = 64;
  for (int index = 0; index < kMostGpus; ++index) {
    if (check_backend(backend, {DeviceKind::kCuda, index}).ok()) return true;
  }
  return false;
}

nb::list usable_backends() {
  nb::list names;
  for (const Backend backend : {Backend::kReference, Backend::kCpu}) {
    if (check_backend(backend, {}).ok()) names.append(backend_name(backend));
  }
  for (const Backend backend : {Backend::kSm80, Backend::kSm90}) {
    if (runs_on_some_gpu(backend)) names.append(backend_name(backend));
  }
  return names;
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // The classes and frameworks registered here are kept until the process ends.
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(prepare_for_exit));
  module.attr("__version__") = SPARSEMLA_VERSION;
  module.def("set_framework_finder", Framework::set_finder);
  module.def("set_structure_classes", set_structure_classes);
  module.def("entry_widths", entry_widths);
  module.def("backends", usable_backends);
  module.def("cpu_threads", cpu_threads);
  module.def("set_cpu_threads", [](nb::handle threads) {
    set_cpu_threads(Argument{threads, "set_cpu_threads", "threads"}.integer(0));
  });

  define_workspace_measured(module);
  define_formats(module);
  define_operations(module);
  define_device_memory(module);
}

}  // namespace
}  // namespace sparsemla::python

NB_MODULE(_native, module) { sparsemla::python::define_module(module); }
