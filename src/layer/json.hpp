#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "layer/fields.hpp"

namespace moe4 {

/// A spec, a device or one of their fields. An infinite limit becomes null.
template <class T>
nlohmann::ordered_json as_json(const T& value) {
  if constexpr (Record<T>) {
    nlohmann::ordered_json fields;
    for_each_field(value,
                   [&](const char* name, const auto& field) { fields[name] = as_json(field); });
    return fields;
  } else if constexpr (std::is_enum_v<T> || std::same_as<T, Device>) {
    return to_string(value);
  } else if constexpr (std::same_as<T, float>) {
    return std::isfinite(value) ? nlohmann::ordered_json(widen(value)) : nullptr;
  } else {
    return value;
  }
}

}  // namespace moe4
