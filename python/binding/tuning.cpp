#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "fail.hpp"
#include "host.hpp"
#include "module.hpp"
#include "moe4/layer.hpp"

namespace moe4::binding {
namespace {

using namespace nb::literals;

/// As bytes, since a warning may quote a damaged file.
nb::list as_list(const std::vector<std::string>& warnings) {
  nb::list list;
  for (const std::string& warning : warnings) list.append(nb::bytes(warning.c_str()));
  return list;
}

/// The tuner makes do with less memory if it can tell that there was too little.
Allocator tuning_allocator(const Host& host) {
  return [allocator = host.allocator()](size_t bytes, Device device) {
    const nb::gil_scoped_acquire gil;
    try {
      return allocator(bytes, device);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;  // As torch.OutOfMemoryError is.
      fail(ErrorKind::out_of_memory, "cannot allocate {} bytes", bytes);
    }
  };
}

/// `packed` is a tensor, or a layer that owns its weights.
nb::tuple tune_engine(const Hosted<Engine>& engine, nb::handle packed, int64_t max_tokens,
                      double budget, bool again, nb::handle progress) {
  const Matrix weights = nb::isinstance<Hosted<Layer>>(packed)
                             ? nb::cast<const Hosted<Layer>&>(packed).value.experts().weights
                             : input("packed", packed);
  const auto step = [progress, bar = terminal_progress()](size_t done, size_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) {
      progress(done, total);
    } else if (bar) {
      bar(done, total);
    }
  };
  const TuneOptions options{max_tokens,          budget, again, step, tuning_allocator(engine.host),
                            engine.host.stream()};
  const TuneReport report = without_gil([&] { return tune(engine.value, weights, options); });
  nb::list buckets;
  for (const auto& [tokens, tactic, default_tactic, microseconds] : report.buckets) {
    buckets.append(nb::make_tuple(tokens, tactic, default_tactic, microseconds));
  }
  return nb::make_tuple(buckets, report.seconds, as_list(report.warnings));
}

}  // namespace

void bind_tuning(nb::module_& module) {
  using Self = const Hosted<Engine>&;
  module.def("tune", tune_engine, "engine"_a, "packed"_a, "max_tokens"_a, "budget"_a, "again"_a,
             "progress"_a.none());
  module.def("tuned_tactics", [](Self engine) { return tuned_tactics(engine.value); });
  module.def("set_tuned_tactics", [](Self engine, const TunedTactics& tactics) {
    set_tuned_tactics(engine.value, tactics);
  });
  module.def("take_cache_warnings",
             [](Self engine) { return as_list(take_cache_warnings(engine.value)); });
}

}  // namespace moe4::binding
