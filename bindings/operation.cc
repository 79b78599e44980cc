#include "operation.h"

#include <vector>

#include "definitions.h"

namespace sparsemla::python {
namespace {

// In a function, so that it exists before the first static Operation does.
std::vector<Definition>& definitions() {
  static std::vector<Definition> all;
  return all;
}

nb::dict xla_handlers() {
  nb::dict all;
  for (const Definition& definition : definitions()) {
    if (definition.on_cpu == nullptr) continue;
    nb::dict by_platform;
    by_platform["cpu"] = nb::capsule(reinterpret_cast<void*>(definition.on_cpu));
    by_platform["CUDA"] = nb::capsule(reinterpret_cast<void*>(definition.on_gpu));
    all[definition.name] = by_platform;
  }
  return all;
}

}  // namespace

void add_definition(Definition definition) { definitions().push_back(std::move(definition)); }

void define_operations(nb::module_& module) {
  for (const Definition& definition : definitions()) definition.define(module);
  module.def("xla_handlers", xla_handlers);
}

}  // namespace sparsemla::python
