// Converts the plain structs to and from the dataclasses of the same names in moe4.spec.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "fail.hpp"
#include "layer/fields.hpp"

namespace moe4::binding {

namespace nb = nanobind;

template <Record T>
nb::object python_class() {
  return nb::module_::import_("moe4.spec")
      .attr(std::same_as<T, Activation>    ? "Activation"
            : std::same_as<T, RoutingRule> ? "RoutingRule"
            : std::same_as<T, LayerSpec>   ? "LayerSpec"
                                           : "DeviceInfo");
}

template <class T>
nb::object to_python(const T& value) {
  if constexpr (Record<T>) {
    nb::dict fields;
    for_each_field(value,
                   [&](const char* name, const auto& field) { fields[name] = to_python(field); });
    return python_class<T>()(**fields);
  } else if constexpr (std::is_enum_v<T> || std::same_as<T, Device>) {
    return nb::cast(std::string(to_string(value)));
  } else if constexpr (std::same_as<T, float>) {
    return nb::cast(widen(value));
  } else {
    return nb::cast(value);
  }
}

template <class T>
T from_python(const char* name, nb::handle object) {
  const auto expect = [&](bool right, const char* what) {
    if (right) return;
    fail(ErrorKind::invalid_argument, "{} is {}, but must be {}", name, nb::repr(object).c_str(),
         what);
  };
  T value{};
  if constexpr (Record<T>) {
    const nb::object type = python_class<T>();
    expect(nb::isinstance(object, type), nb::type_name(type).c_str());
    for_each_field(value, [&]<class Field>(const char* key, Field& field) {
      field = from_python<Field>(key, object.attr(key));
    });
  } else if constexpr (std::is_enum_v<T>) {
    value = parse<T>(from_python<std::string>(name, object));
  } else if constexpr (std::same_as<T, Device>) {
    value = parse_device(from_python<std::string>(name, object));
  } else {
    expect(nb::try_cast(object, value), std::same_as<T, bool>    ? "True or False"
                                        : std::integral<T>       ? "an integer in range"
                                        : std::floating_point<T> ? "a number"
                                                                 : "a string");
  }
  return value;
}

}  // namespace moe4::binding
