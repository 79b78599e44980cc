#include "argument.h"

#include <nanobind/stl/string_view.h>

#include <limits>
#include <stdexcept>

#include "interpreter.h"

namespace sparsemla::python {
namespace {

// NumPy's scalars pass. Tensors do not, though they convert to numbers, because that would wait for the device.
bool is_abstract_number(nb::handle value, const char* kind) {
  const nb::object numbers = take_result(stop_at_exit(PyImport_ImportModule, "numbers"));
  const int answer = stop_at_exit(PyObject_IsInstance, value.ptr(), nb::getattr(numbers, kind).ptr());
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

}  // namespace

void raise_if_failed(const Status& status) {
  switch (status.code()) {
    case StatusCode::kOk: return;
    case StatusCode::kInvalidArgument:
    case StatusCode::kUnsupported: throw nb::value_error(status.message().c_str());
    case StatusCode::kInvalidType: throw nb::type_error(status.message().c_str());
    case StatusCode::kDeviceError: throw std::runtime_error(status.message());
  }
}

std::string Argument::message(const std::string& complaint) const {
  const std::string prefix = owner != nullptr ? std::string(owner) + "." : "";
  return std::string(operation) + ": " + prefix + name + " " + complaint;
}

void Argument::raise_value_error(const std::string& complaint) const {
  throw nb::value_error(message(complaint).c_str());
}

void Argument::raise_type_error(const std::string& complaint) const {
  throw nb::type_error(message(complaint).c_str());
}

void Argument::raise_wrong_class(const char* expected) const {
  const std::string given = is_none() ? "None" : std::string("of type ") + nb::inst_name(value).c_str();
  raise_type_error("is " + given + ", but must be " + expected);
}

void Argument::raise_out_of_range(const std::string& expected) const {
  raise_value_error(std::string("is ") + nb::repr(value).c_str() + ", but must be " + expected);
}

bool Argument::is_number() const {
  return PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()) || is_abstract_number(value, "Real");
}

bool Argument::flag() const { return static_cast<bool>(nb::bool_(value)); }

float Argument::real() const {
  if (!is_number()) raise_wrong_class("a number");
  return static_cast<float>(static_cast<double>(nb::float_(value)));
}

std::string_view Argument::text() const {
  if (!nb::isinstance<nb::str>(value)) raise_wrong_class("a string");
  return nb::cast<std::string_view>(value);
}

nb::object Argument::index() const {
  if (!PyLong_Check(value.ptr()) && !is_abstract_number(value, "Integral")) raise_wrong_class("an integer");
  return nb::int_(value);
}

int64_t Argument::saturated_integer() const {
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(index().ptr(), &overflow);
  if (overflow == 0) return result;
  return overflow > 0 ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int64_t>::min();
}

uint64_t Argument::bits() const {
  const nb::object number = index();
  if (uint64_t result = 0; nb::try_cast(number, result)) return result;
  if (int64_t result = 0; nb::try_cast(number, result)) return static_cast<uint64_t>(result);
  raise_out_of_range("a 64-bit integer");
}

int Argument::integer(int least, int most) const {
  const int64_t result = saturated_integer();
  if (result < least) raise_out_of_range("at least " + std::to_string(least));
  if (result > most) raise_out_of_range("at most " + std::to_string(most));
  return static_cast<int>(result);
}

}  // namespace sparsemla::python
