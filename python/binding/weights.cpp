#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "device/transfer.hpp"
#include "module.hpp"
#include "moe4/checkpoint.hpp"
#include "moe4/quantize.hpp"
#include "moe4/random.hpp"
#include "records.hpp"
#include "tensors.hpp"

namespace moe4::binding {
namespace {

Fp4Matrix view_matrix(Format format, nb::handle matrix) {
  if (matrix.is_none()) return {};
  return {codes_input(matrix.attr("codes")), scales_input(matrix.attr("scales"), format),
          from_python<float>("global_scale", matrix.attr("global_scale")),
          from_python<float>("input_scale", matrix.attr("input_scale")),
          input("bias", matrix.attr("bias"), Shape::row)};
}

void for_each_tensor(auto& router, auto visit) {
  visit("weight", router.weight, Shape::matrix);
  visit("input_scale", router.input_scale, Shape::row);
  visit("logit_bias", router.logit_bias, Shape::row);
  visit("selection_bias", router.selection_bias, Shape::row);
  visit("expert_scale", router.expert_scale, Shape::row);
  visit("token_experts", router.token_experts, Shape::matrix);
}

/// `experts` maps ids to (gate, up, down). The caller keeps the tensors alive.
LayerWeights view_weights(nb::handle python_spec, const nb::dict& experts, nb::handle router) {
  LayerWeights weights{.spec = from_python<LayerSpec>("spec", python_spec)};
  const Format format = weights.spec.format;
  std::map<int, ExpertWeights> views;
  for (const auto [id, matrices] : experts) {
    views[from_python<int>("an expert's id", id)] = {view_matrix(format, matrices[0]),
                                                     view_matrix(format, matrices[1]),
                                                     view_matrix(format, matrices[2])};
  }
  weights.expert = [views = std::move(views)](int id) {
    const auto found = views.find(id);
    require(found != views.end(), "expert {} is not among the {} that were given", id,
            views.size());
    return found->second;
  };
  for_each_tensor(weights.router, [&](const char* name, Matrix& matrix, Shape shape) {
    matrix = input(name, router.attr(name), shape);
  });
  return weights;
}

/// A NumPy copy. NumPy has no BF16, so that becomes FP32.
nb::object to_numpy(const Matrix& matrix, Shape shape = Shape::matrix) {
  if (!matrix.present()) return nb::none();
  const bool bf16 = matrix.dtype == DType::bf16;
  nb::object array = nb::module_::import_("numpy").attr("empty")(
      nb::make_tuple(matrix.rows, matrix.columns), bf16 ? "uint16" : to_string(matrix.dtype));
  std::vector<Memory> keep;
  copy_dense(nb::cast<nb::ndarray<>>(array).data(), on_host(matrix, keep, nullptr));
  if (bf16) array = (array.attr("astype")("uint32") << nb::int_(16)).attr("view")("float32");
  return shape == Shape::row ? array[0] : array;
}

nb::object copy_matrix(const Fp4Matrix& matrix) {
  if (!matrix.codes.present()) return nb::none();
  return nb::make_tuple(to_numpy(matrix.codes), to_numpy(matrix.scales), matrix.global_scale,
                        matrix.input_scale, to_numpy(matrix.bias, Shape::row));
}

nb::tuple copy_expert(const LayerWeights& weights, int id) {
  require(id >= 0 && id < weights.spec.experts, "there is no expert {}: the layer has {}", id,
          weights.spec.experts);
  const ExpertWeights expert = weights.expert(id);
  return nb::make_tuple(copy_matrix(expert.gate), copy_matrix(expert.up), copy_matrix(expert.down));
}

nb::dict copy_router(const LayerWeights& weights) {
  nb::dict tensors;
  for_each_tensor(weights.router, [&](const char* name, const Matrix& matrix, Shape shape) {
    tensors[name] = to_numpy(matrix, shape);
  });
  return tensors;
}

nb::dict describe_checkpoint(const Checkpoint& checkpoint) {
  const CheckpointInfo& info = checkpoint.info();
  nb::dict fields;
  fields["family"] = info.family;
  fields["dialect"] = info.dialect;
  fields["spec"] = to_python(info.spec);
  fields["router_input"] = info.router_input;
  fields["moe_layers"] = info.moe_layers;
  fields["hash_layers"] = info.hash_layers;
  fields["present_layers"] = info.present_layers;
  fields["bytes"] = info.bytes;
  return fields;
}

float quantize_into(std::string_view format, nb::handle values, nb::handle codes,
                    nb::handle scales) {
  const std::array views{input("values", values), output("codes", codes), output("scales", scales)};
  const nb::gil_scoped_release unlocked;
  return quantize(parse<Format>(format), views[0], views[1], views[2]);
}

void dequantize_into(std::string_view format, nb::handle matrix, nb::handle values) {
  const Fp4Matrix from = view_matrix(parse<Format>(format), matrix);
  const Matrix to = output("values", values);
  const nb::gil_scoped_release unlocked;
  dequantize(parse<Format>(format), from, to);
}

}  // namespace

void bind_weights(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<LayerWeights>(module, "Weights")
      .def_prop_ro("spec", [](const LayerWeights& weights) { return to_python(weights.spec); })
      .def("expert", copy_expert)
      .def("router", copy_router);
  module.def("view_weights", view_weights, nb::keep_alive<0, 2>(), nb::keep_alive<0, 3>());
  module.def("random_weights", [](nb::handle spec, uint64_t seed) {
    return random_weights(from_python<LayerSpec>("spec", spec), seed);
  });
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), Unlocked())
      .def("info", describe_checkpoint)
      .def("layer", &Checkpoint::layer, Unlocked());
  module.def("block_size", [](std::string_view name) { return block_size(parse<Format>(name)); });
  module.def("quantize", quantize_into);
  module.def("dequantize", dequantize_into);
}

}  // namespace moe4::binding
