// Bad arguments are refused by name, before anything is written.
#include <gmock/gmock.h>

#include "harness.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

void expect_refused(const std::function<void()>& action, const std::string& words) {
  EXPECT_THAT(action, testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
}

TEST_P(Conformance, RefusesBadCalls) {
  const Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  const Call call = Call::random(subject.spec(), 8);
  const auto x = Tensor::input(call.x, call.dtype, device());
  const auto ids = Tensor::input(call.ids, call.id_type, device());
  const auto weights = Tensor::input(call.weights, call.weight_type, device());
  const auto counts = Tensor::input(Table(1, 8), DType::i32, device());
  const auto out = Tensor::output(8, 256, call.dtype, device());
  const DirtyScratch scratch(subject.layer().engine().scratch_bytes(8), device());
  struct Arguments {
    PackedExperts experts;
    Batch batch;
    CallContext context;
  };
  const auto refuses = [&](const std::string& words, const std::function<void(Arguments&)>& edit) {
    Arguments a{subject.layer().experts(), {x.view(), ids.view(), weights.view(), {}, out.view()}};
    edit(a);
    expect_refused([&] { subject.layer().engine().run(a.experts, a.batch, a.context); }, words);
  };
  refuses("x has shape [8, 128], but must have shape [8, 256]",
          [](Arguments& a) { a.batch.x.columns = 128; });
  refuses("x is float64", [](Arguments& a) { a.batch.x.dtype = DType::f64; });
  refuses("x is on cuda:7", [](Arguments& a) { a.batch.x.device = {DeviceKind::cuda, 7}; });
  refuses("x has a null", [](Arguments& a) { a.batch.x.data = nullptr; });
  refuses("aligned to its 2-byte", [](Arguments& a) { a.batch.x.data = a.batch.x.at(0, 0) + 1; });
  refuses("16777217 tokens", [](Arguments& a) { a.batch.x.rows = kMaxTokens + 1; });
  refuses("out is float16", [](Arguments& a) { a.batch.out.dtype = DType::f16; });
  refuses("out has shape [7, 256]", [](Arguments& a) { a.batch.out.rows = 7; });
  refuses("out overlaps x", [](Arguments& a) { a.batch.x = a.batch.out; });
  refuses("overlaps itself", [](Arguments& a) { a.batch.out.row_stride = 255; });
  refuses("ids is missing", [](Arguments& a) { a.batch.ids = {}; });
  refuses("ids is float32", [](Arguments& a) { a.batch.ids = a.batch.weights; });
  refuses("weights has shape [8, 1]", [](Arguments& a) { a.batch.weights.columns = 1; });
  refuses("takes neither", [&](Arguments& a) { a.batch.counts = counts.view(); });
  refuses("a multiple of the 8 local experts", [&](Arguments& a) {
    a.batch = {x.view().slice_rows(0, 7), {}, {}, counts.view(), out.view().slice_rows(0, 7)};
  });
  refuses("the packed weights has shape", [](Arguments& a) { a.experts.weights.rows = 7; });
  refuses("aligned to 64",
          [](Arguments& a) { a.experts.weights.data = a.experts.weights.at(0, 8); });
  refuses("first_expert is 8", [](Arguments& a) { a.experts.first_expert = 8; });
  refuses("expert_map has shape", [](Arguments& a) { a.experts.expert_map = a.batch.ids; });
  refuses("tactic is 'fastest'", [](Arguments& a) { a.context.tactic = "fastest"; });
  refuses("but this call needs",
          [&](Arguments& a) { a.context.scratch = scratch.bytes().subspan(1); });
  refuses("scratch overlaps x", [](Arguments& a) { a.context.scratch = {a.batch.x.at(0, 0), 64}; });
  EXPECT_TRUE(out.read().same_bits(Tensor::output(8, 256, call.dtype, device()).read()));
}

TEST(Refusals, BadSpecs) {
  const auto refuses = [](const std::string& words, const std::function<void(LayerSpec&)>& edit) {
    LayerSpec spec = small_spec(Format::mxfp4);
    edit(spec);
    expect_refused([&] { Engine(spec, 1, describe({})); }, words);
  };
  refuses("experts is 1025", [](LayerSpec& spec) { spec.experts = 1025; });
  refuses("top_k is 9", [](LayerSpec& spec) { spec.top_k = 9; });
  refuses("hidden is 0", [](LayerSpec& spec) { spec.hidden = 0; });
  refuses("intermediate is 80, but mxfp4", [](LayerSpec& spec) { spec.intermediate = 80; });
  refuses("limit -1", [](LayerSpec& spec) { spec.activation.limit = -1; });
  refuses("geglu takes no", [](LayerSpec& spec) { spec.activation = {ActivationKind::geglu, 2}; });
  refuses("groups is 3", [](LayerSpec& spec) { spec.routing.groups = 3; });
}

TEST(Refusals, BadOptions) {
  const auto refuses = [](const std::string& words, const LayerOptions& options) {
    expect_refused([&] { Layer(random_weights(small_spec(Format::mxfp4)), Device{}, options); },
                   words);
  };
  refuses("backend is 'tpu'", {.engine = {.backend = "tpu"}});
  refuses("cannot run this layer", {.engine = {Precision::fp8}});
  refuses("tp is (0, 5)", {.tp = {0, 5}});
  refuses("ep is (2, 2)", {.ep = {2, 2}});
  refuses("expert_map has 2 entries", {.expert_map = {0, 1}});
  refuses("repeats 1", {.expert_map = {0, 1, 1, -1, -1, -1, -1, -1}});
  refuses("this rank has 0 experts", {.expert_map = std::vector(8, -1)});
}

TEST(Refusals, BadWeights) {
  const auto refuses = [](const std::string& words, void (*edit)(ExpertWeights&)) {
    const auto weights =
        edited(random_weights(small_spec(Format::nvfp4)), [&](int id, auto& expert) {
          if (id == 5) edit(expert);
        });
    expect_refused([&] { Layer(weights, Device{}, {.ep = {1, 2}}); }, "expert 5's " + words);
  };
  refuses("gate codes is missing", [](ExpertWeights& e) { e.gate = {}; });
  refuses("up codes has shape [256, 64]", [](ExpertWeights& e) { e.up = e.down; });
  refuses("up scales is float32", [](ExpertWeights& e) { e.up.scales.dtype = DType::f32; });
  refuses("down global scale is inf", [](ExpertWeights& e) { e.down.global_scale = INFINITY; });
  refuses("down has a bias", [](ExpertWeights& e) { e.down.bias = e.down.codes; });
  refuses("up has a NaN scale in row 9",
          [](ExpertWeights& e) { *e.up.scales.at(9, 2) = std::byte{0x7F}; });
}

}  // namespace
}  // namespace moe4::conformance
