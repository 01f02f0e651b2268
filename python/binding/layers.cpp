#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "host.hpp"
#include "module.hpp"
#include "moe4/layer.hpp"
#include "records.hpp"

namespace moe4::binding {
namespace {

using namespace nb::literals;

EngineOptions engine_options(nb::handle activations, nb::handle backend, nb::handle invariant) {
  return {.activations = from_python<Precision>("activations", activations),
          .backend = backend.is_none() ? "" : from_python<std::string>("backend", backend),
          .batch_invariant = from_python<bool>("batch_invariant", invariant)};
}

Batch view_batch(nb::handle x, nb::handle ids, nb::handle weights, nb::handle counts,
                 nb::handle out) {
  return {input("x", x), input("ids", ids), input("weights", weights),
          input("counts", counts, Shape::row), output("out", out)};
}

RouterInput view_routing(nb::handle router_input, nb::handle logits, nb::handle token_ids) {
  return {input("router_input", router_input), input("logits", logits),
          input("token_ids", token_ids, Shape::column)};
}

void run_engine(const Hosted<Engine>& engine, nb::handle packed, nb::handle x, nb::handle ids,
                nb::handle weights, nb::handle counts, nb::handle expert_map, int first_expert,
                nb::handle out, nb::handle scratch, std::optional<std::string_view> tactic) {
  const PackedExperts experts{input("packed", packed), input("expert_map", expert_map, Shape::row),
                              first_expert};
  const Batch batch = view_batch(x, ids, weights, counts, out);
  engine.host.call(engine.value.scratch_bytes(batch.x.rows), scratch, tactic.value_or(""),
                   [&](const CallContext& context) { engine.value.run(experts, batch, context); });
}

void pack(const Hosted<Engine>& engine, const LayerWeights& weights, const std::vector<int>& rows,
          nb::handle packed) {
  const Matrix to = output("packed", packed);
  const Stream stream = engine.host.stream();
  without_gil([&] { engine.value.pack(weights.expert, rows, to, stream); });
}

void route(const Hosted<Router>& router, nb::handle router_input, nb::handle logits,
           nb::handle token_ids, nb::handle ids, nb::handle weights) {
  const RouterInput routing = view_routing(router_input, logits, token_ids);
  const std::array outputs{output("ids", ids), output("weights", weights)};
  router.host.call(router.value.scratch_bytes(outputs[0].rows), nb::none(), {},
                   [&](const CallContext& context) {
                     router.value.route(routing, outputs[0], outputs[1], context);
                   });
}

void forward(const Hosted<Layer>& hosted, nb::handle x, nb::handle ids, nb::handle weights,
             nb::handle counts, nb::handle router_input, nb::handle logits, nb::handle token_ids,
             nb::handle out, nb::handle scratch, std::optional<std::string_view> tactic) {
  const Layer& layer = hosted.value;
  const Batch batch = view_batch(x, ids, weights, counts, out);
  if (ids.is_none() && weights.is_none() && counts.is_none()) {
    const RouterInput routing = view_routing(router_input, logits, token_ids);
    hosted.host.call(
        layer.scratch_bytes(batch.x.rows), scratch, tactic.value_or(""),
        [&](const CallContext& context) { layer.forward(batch.x, batch.out, routing, context); });
    return;
  }
  require(router_input.is_none() && logits.is_none() && token_ids.is_none(),
          "router_input, logits and token_ids are for the router, but ids, weights or counts say "
          "that the caller has routed");
  hosted.host.call(layer.engine().scratch_bytes(batch.x.rows), scratch, tactic.value_or(""),
                   [&](const CallContext& context) { layer.forward(batch, context); });
}

Hosted<Layer> make_layer(const LayerWeights& weights, nb::handle device,
                         std::optional<Framework> framework, const EngineOptions& engine,
                         std::pair<int, int> tp, std::pair<int, int> ep,
                         const std::optional<std::vector<int32_t>>& expert_map) {
  require(!expert_map || !expert_map->empty(),
          "expert_map has 0 entries, but needs one for each expert");
  const auto info = from_python<DeviceInfo>("device", device);
  const Host host{std::move(framework), info.device};
  const LayerOptions options{engine,
                             {tp.first, tp.second},
                             {ep.first, ep.second},
                             expert_map.value_or(std::vector<int32_t>{}),
                             host.allocator(),
                             host.stream()};
  return {without_gil([&] { return Layer(weights, info, options); }), host};
}

void bind_engine(nb::module_& module) {
  using Self = const Hosted<Engine>&;
  module.def("make_engine", [](nb::handle spec, int local_experts, nb::handle device,
                               std::optional<Framework> framework, const EngineOptions& options) {
    const auto info = from_python<DeviceInfo>("device", device);
    return Hosted<Engine>{{from_python<LayerSpec>("spec", spec), local_experts, info, options},
                          {std::move(framework), info.device}};
  });
  nb::class_<Hosted<Engine>>(module, "Engine")
      .def_prop_ro("spec", [](Self self) { return to_python(self.value.spec()); })
      .def_prop_ro("device", [](Self self) { return to_string(self.value.device()); })
      .def_prop_ro("backend", [](Self self) { return self.value.backend(); })
      .def_prop_ro("local_experts", [](Self self) { return self.value.local_experts(); })
      .def_prop_ro("expert_bytes", [](Self self) { return self.value.expert_bytes(); })
      .def("scratch_bytes", [](Self self, int64_t n) { return self.value.scratch_bytes(n); })
      .def("tactics", [](Self self, int64_t tokens) { return self.value.tactics(tokens); })
      .def("tactic_for",
           [](Self self, int64_t tokens) {
             const auto [name, origin] = self.value.tactic_for(tokens);
             return std::pair(name, to_string(origin));
           })
      .def("pack", pack)
      .def("run", run_engine, "packed"_a, "x"_a, "ids"_a.none(), "weights"_a.none(),
           "counts"_a.none(), "expert_map"_a.none(), "first_expert"_a, "out"_a, "scratch"_a.none(),
           "tactic"_a);
}

void bind_router(nb::module_& module) {
  module.def("make_router", [](const Hosted<Engine>& engine, const LayerWeights& weights) {
    const Host& host = engine.host;
    return Hosted<Router>{{engine.value, weights.router, host.allocator(), host.stream()}, host};
  });
  nb::class_<Hosted<Router>>(module, "Router")
      .def("route", route, "router_input"_a.none(), "logits"_a.none(), "token_ids"_a.none(),
           "ids"_a, "weights"_a)
      .def("update", [](Hosted<Router>& self, const LayerWeights& weights) {
        self.value.update(weights.router, self.host.stream());
      });
}

void bind_layer(nb::module_& module) {
  using Self = Hosted<Layer>&;
  module.def("make_layer", make_layer);
  nb::class_<Hosted<Layer>>(module, "Layer")
      .def_prop_ro("engine",
                   [](Self self) { return Hosted<Engine>{self.value.engine(), self.host}; })
      .def_prop_ro("router",
                   [](Self self) { return Hosted<Router>{self.value.router(), self.host}; })
      .def("scratch_bytes", [](Self self, int64_t n) { return self.value.scratch_bytes(n); })
      .def("forward", forward, "x"_a, "ids"_a.none(), "weights"_a.none(), "counts"_a.none(),
           "router_input"_a.none(), "logits"_a.none(), "token_ids"_a.none(), "out"_a,
           "scratch"_a.none(), "tactic"_a)
      .def("update", [](Self self, const LayerWeights& weights, const std::vector<int>& ids) {
        const Stream stream = self.host.stream();
        without_gil([&] { self.value.update(weights, ids, stream); });
      });
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle, nb::callable, nb::callable>());
  const nb::class_<EngineOptions> options(module, "EngineOptions");
  module.def("engine_options", engine_options, "activations"_a.none(), "backend"_a.none(),
             "batch_invariant"_a.none());
  bind_engine(module);
  bind_router(module);
  bind_layer(module);
}

}  // namespace moe4::binding
