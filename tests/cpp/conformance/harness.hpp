// One suite for every backend, precision and tactic. Tests whose names start with "Heavy" are the
// ones to leave out under a memory checker.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "moe4/layer.hpp"
#include "moe4/random.hpp"
#include "tensor.hpp"

namespace moe4::conformance {

inline constexpr std::array kFormats{Format::mxfp4, Format::nvfp4};
inline constexpr Activation kGptOssActivation{.alpha = 1.702F, .beta = 1, .limit = 7};

/// A backend on its device, at one activation precision.
struct Target {
  std::string name;
  EngineOptions engine;
  DeviceInfo device;
  std::string obstacle;  ///< Why it cannot run here; empty if it can.
};

void PrintTo(const Target& target, std::ostream* stream);

/// Tests of this fixture run once on each target.
class Conformance : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  static Device device() { return GetParam().device.device; }
  static bool lossy() { return GetParam().engine.activations != Precision::bf16; }
  static std::span<const DType> token_types();
};

LayerSpec small_spec(Format format, int experts = 8, int top_k = 2, int hidden = 256,
                     int intermediate = 128);

std::string summary(const LayerSpec& spec);

/// The same layer, with edit(id, weights) applied to each expert. It may write through the views.
LayerWeights edited(LayerWeights weights, const std::function<void(int, ExpertWeights&)>& edit);

/// Sets each element of a byte matrix to value(row, column).
void fill(const Matrix& bytes, const std::function<int(int64_t, int64_t)>& value);

/// The arguments of one forward call.
struct Call {
  Table x;
  Table ids;
  Table weights;
  Table counts;
  DType dtype = DType::bf16;
  DType id_type = DType::i32;
  DType weight_type = DType::f32;
  Layout x_layout = {};
  Layout out_layout = {};
  Layout routing_layout = {};

  /// Each token has distinct experts, and positive weights.
  static Call random(const LayerSpec& spec, int64_t tokens, uint64_t seed = 0);

  /// Replaces rows from `first` on by those of another call.
  void set_tokens(int64_t first, const Call& source);
};

/// Exactly `size` bytes of 0xFF, between canaries.
class DirtyScratch {
 public:
  DirtyScratch(size_t size, Device device);
  DirtyScratch(const DirtyScratch&) = delete;
  ~DirtyScratch();
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  Device device_;
  Memory memory_;
  std::span<std::byte> bytes_;
};

/// Rows that the call left alone are NaN.
Table run(const Engine& engine, const PackedExperts& experts, const Call& call,
          const CallContext& context = {});

/// A layer on a target, beside its float64 reference.
class Subject {
 public:
  Subject(const Target& target, const LayerWeights& weights, const LayerOptions& options = {});

  Layer& layer() { return layer_; }
  [[nodiscard]] const Layer& layer() const { return layer_; }
  [[nodiscard]] const LayerSpec& spec() const { return layer_.spec(); }
  [[nodiscard]] std::vector<std::string> tactics(const Call& call) const;

  /// Runs on dirty scratch of exactly the size asked for.
  [[nodiscard]] Table run(const Call& call, std::string_view tactic = {}) const;

  /// The reference's result, which is computed once for all targets.
  const Table& expected(const Call& call);

  /// One line that names the target, tactic and shape.
  [[nodiscard]] std::string label(const Call& call, std::string_view tactic) const;

  /// Whether `actual` is within the target's bounds, over all its rows and on each.
  [[nodiscard]] testing::AssertionResult close(const Table& actual, const Table& expected) const;

  /// Checks every tactic against the reference.
  void expect_matches(const Call& call, std::string_view note = {});

 private:
  Target target_;
  LayerWeights weights_;
  LayerOptions options_;
  Layer layer_;
  std::optional<Layer> reference_;
  std::string fingerprint_;
};

}  // namespace moe4::conformance
