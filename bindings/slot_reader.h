// Reads one attribute of a class with __slots__ straight from its place in the object, which spares a search by name.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <cstddef>
#include <string_view>

namespace sparsemla::python {

namespace nb = nanobind;

class SlotReader {
 public:
  // `type` must never be freed.
  SlotReader(nb::handle type, const char* name) : name_(name) {
    const auto* member =
        static_cast<const PyMemberDef*>(PyType_GetSlot(reinterpret_cast<PyTypeObject*>(type.ptr()), Py_tp_members));
    for (; member != nullptr && member->name != nullptr; ++member) {
      if (member->type != T_OBJECT_EX || std::string_view(member->name) != name) continue;
      type_ = type;
      offset_ = member->offset;
    }
  }

  // A subclass may override the attribute, so its objects are asked by name.
  nb::object read(nb::handle object) const {
    if (object.type().is(type_)) {
      PyObject* const value = *reinterpret_cast<PyObject**>(reinterpret_cast<std::byte*>(object.ptr()) + offset_);
      if (value != nullptr) return nb::borrow(value);
    }
    return nb::getattr(object, name_);
  }

 private:
  const char* name_;
  nb::handle type_;  // Null if it has no such slot.
  Py_ssize_t offset_ = 0;
};

}  // namespace sparsemla::python
