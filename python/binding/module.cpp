#include "module.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "moe4/models.hpp"
#include "records.hpp"

namespace moe4::binding {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    constexpr std::array kClasses{"InvalidArgumentError", "UnsupportedError", "CheckpointError",
                                  "OutOfMemoryError", "DeviceError"};
    const nb::object type =
        nb::module_::import_("moe4.errors").attr(kClasses.at(static_cast<size_t>(error.kind())));
    // A message may quote a damaged file, which need not be UTF-8.
    const nb::bytes message(error.what());
    PyErr_SetObject(type.ptr(), message.attr("decode")("utf-8", "backslashreplace").ptr());
  }
}

}  // namespace
}  // namespace moe4::binding

NB_MODULE(_native, module) {
  using namespace moe4;
  using namespace moe4::binding;
  nb::set_leak_warnings(false);  // Servers exit with their layers alive.
  nb::register_exception_translator(translate);
  module.attr("version") = MOE4_VERSION;
  module.def("describe",
             [](std::string_view device) { return to_python(describe(parse_device(device))); });
  module.def("validate", [](nb::handle spec) { validate(from_python<LayerSpec>("spec", spec)); });
  module.def("model_names", model_names);
  module.def("model_spec", [](std::string_view name) { return to_python(model_spec(name)); });
  bind_weights(module);
  bind_layers(module);
}
