#include "module.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "moe4/models.hpp"
#include "moe4/support.hpp"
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

nb::tuple support(nb::handle spec, int local_experts, nb::handle device,
                  const EngineOptions& options) {
  const Support answer = query_support(from_python<LayerSpec>("spec", spec), local_experts,
                                       from_python<DeviceInfo>("device", device), options);
  nb::dict refusals;
  for (const auto& [name, refusal] : answer.backends) refusals[name.c_str()] = refusal;
  return nb::make_tuple(answer.backend, refusals);
}

}  // namespace
}  // namespace moe4::binding

NB_MODULE(_native, module) {
  using namespace moe4;
  using namespace moe4::binding;
  nb::set_leak_warnings(false);  // Servers exit with their layers alive.
  nb::register_exception_translator(translate);
  const BuildInfo build = build_info();
  module.attr("build") =
      nb::make_tuple(build.version, build.kernel_version, build.cuda_version, build.cuda_targets);
  module.def("describe",
             [](std::string_view device) { return to_python(describe(parse_device(device))); });
  module.def("validate", [](nb::handle spec) { validate(from_python<LayerSpec>("spec", spec)); });
  module.def("model_names", model_names);
  module.def("model_spec", [](std::string_view name) { return to_python(model_spec(name)); });
  bind_weights(module);
  bind_layers(module);
  bind_tuning(module);
  module.def("assume_device", [](std::string_view name) { return to_python(assume_device(name)); });
  module.def("support", support);
}
