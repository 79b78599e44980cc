// The parts of the extension module. Each function takes the arguments of its Python namesake, by position.
#pragma once

#include <nanobind/nanobind.h>

#include "interpreter.h"
#include "tensors/framework.h"

namespace sparsemla::python {

void define_cache_operations(nanobind::module_& module);
void define_indexer_operations(nanobind::module_& module);
void define_attention_operations(nanobind::module_& module);
void define_ranking_operations(nanobind::module_& module);
void define_formats(nanobind::module_& module);
void define_device_memory(nanobind::module_& module);
void define_xla_handlers(nanobind::module_& module);

// Defines a function all of whose arguments may be None, which nanobind refuses by default.
template <class... Handles>
void define_operation(nanobind::module_& module, const char* name, nanobind::object (*function)(Handles...)) {
  const auto call = [name, function](Handles... arguments) {
    note_calling_thread();
    const Framework* framework = nullptr;
    try {
      return function(arguments...);
    } catch (const Intercepted& intercepted) {
      framework = intercepted.framework;
    }
    return framework->dispatch(name, nanobind::make_tuple(arguments...));
  };
  module.def(name, call, (static_cast<void>(sizeof(Handles)), nanobind::arg().none())...);
}

}  // namespace sparsemla::python

// An Argument named after the parameter that holds it. Needs a Call named `call`.
#define ARG(parameter) call.arg(parameter, #parameter)
