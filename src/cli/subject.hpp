// The model, device and layer that the arguments name.
#pragma once

#include "cli/verbs.hpp"
#include "moe4/checkpoint.hpp"

namespace moe4::cli {

/// The checkpoint's facts, or those of the named model.
CheckpointInfo describe_model(const Arguments& arguments);

/// The GPUs present. If there is none, `obstacle` says why.
struct Gpus {
  std::vector<DeviceInfo> devices;
  std::string obstacle;
};

Gpus find_gpus();

/// The device asked for, or else the first GPU that can run the layer, or else the CPU.
DeviceInfo choose_device(const Arguments& arguments, const LayerSpec& spec);

/// The spec and the number of experts that this rank has.
std::pair<LayerSpec, int> local_share(const Arguments& arguments, const LayerSpec& spec);

std::string summary(const LayerSpec& spec);
std::string gigabytes(double bytes);
void warn(const std::vector<std::string>& warnings);

/// A layer that is loaded and announced.
struct Subject {
  LayerWeights weights;
  DeviceInfo device;
  Layer layer;
  Json report;  ///< What was loaded, and where.
};

Subject load_subject(const Arguments& arguments);

/// What --tactic asks for at this size. A named tactic that cannot serve it is refused when run.
std::vector<std::string> wanted_tactics(const Arguments& arguments, const Engine& engine,
                                        int64_t tokens);

}  // namespace moe4::cli
