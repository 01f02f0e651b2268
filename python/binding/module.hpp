#pragma once

#include <nanobind/nanobind.h>

namespace moe4::binding {

void bind_weights(nanobind::module_& module);
void bind_layers(nanobind::module_& module);
void bind_tuning(nanobind::module_& module);

}  // namespace moe4::binding
