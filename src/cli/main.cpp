#include <CLI/CLI.hpp>

#include "cli/verbs.hpp"
#include "moe4/support.hpp"

namespace moe4::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

using Verb = Json (*)(const Arguments&);

void add_model(CLI::App& verb, Arguments& arguments) {
  auto* checkpoint =
      verb.add_option("checkpoint", arguments.checkpoint, "A model's folder or GGUF file");
  verb.add_option("--model", arguments.model, "Instead, random weights of this model's shape")
      ->capture_default_str()
      ->excludes(checkpoint);
  verb.add_flag("--json", arguments.json, "Print one JSON object");
}

void add_shard(CLI::App& verb, const std::string& name, Shard& shard, const std::string& what) {
  verb.add_option_function<std::pair<int, int>>(
          name, [&shard](std::pair<int, int> given) { shard = {given.first, given.second}; }, what)
      ->delimiter(',')
      ->type_name("RANK,SIZE");
}

void add_engine(CLI::App& verb, Arguments& arguments) {
  EngineOptions& engine = arguments.options.engine;
  verb.add_option("--device", arguments.device, "cpu, cuda or cuda:N; by default the best present");
  verb.add_option("--backend", engine.backend, "Force a backend; moe4 doctor lists them");
  verb.add_option("--activations", arguments.activations, "bf16, or the lossy fp8 or fp4")
      ->capture_default_str();
  verb.add_flag("--batch-invariant", engine.batch_invariant, "Use only batch-invariant tactics");
  add_shard(verb, "--tp", arguments.options.tp, "One rank of tensor parallelism");
  add_shard(verb, "--ep", arguments.options.ep, "One rank of expert parallelism");
}

void add_layer(CLI::App& verb, Arguments& arguments) {
  add_engine(verb, arguments);
  verb.add_option("--layer", arguments.layer, "By default the first MoE layer")
      ->needs("checkpoint");
}

void add_batches(CLI::App& verb, Arguments& arguments) {
  add_layer(verb, arguments);
  verb.add_option("--tokens", arguments.tokens,
                  "Batch sizes, such as 1,64; by default to suit the device")
      ->delimiter(',')
      ->check(CLI::Range(int64_t{1}, kMaxTokens).description(""));
  verb.add_option("--tactic", arguments.tactic, "Force this tactic, or run all")
      ->type_name("NAME|all");
}

void define_verbs(CLI::App& app, Arguments& arguments, Verb& chosen) {
  const auto add = [&](const char* name, Verb verb, const char* what) -> CLI::App& {
    CLI::App& command =
        *app.add_subcommand(name, what)->callback([&chosen, verb] { chosen = verb; });
    add_model(command, arguments);
    return command;
  };
  const CLI::Validator positive = CLI::PositiveNumber.description("");

  CLI::App& doctor_verb = add("doctor", doctor, "Say what this build can run here, and why not");
  add_engine(doctor_verb, arguments);
  doctor_verb.add_option("--assume", arguments.assume, "Answer for a GPU such as sm_120")
      ->excludes("--device");

  add("inspect", inspect, "Describe a checkpoint's MoE layers");
  add_batches(add("check", check, "Compare a layer's results with the float64 reference"),
              arguments);

  CLI::App& bench_verb = add("bench", bench, "Time a layer");
  add_batches(bench_verb, arguments);
  bench_verb.add_option("--peak-tbps", arguments.terabytes_per_second, "The floor's TB/s")
      ->check(positive);
  bench_verb.add_option("--peak-tflops", arguments.teraflops, "The floor's TFLOP/s")
      ->check(positive);

  CLI::App& tune_verb = add("tune", tune, "Find the fastest tactics, and keep them in the cache");
  add_layer(tune_verb, arguments);
  tune_verb.add_option(
      "--max-tokens", arguments.tuning.max_tokens,
      fmt::format("The most tokens in a batch; by default {}", kDefaultTunedTokens));
  tune_verb.add_option("--budget", arguments.tuning.budget_seconds, "Seconds to stop near")
      ->capture_default_str();
  tune_verb.add_flag("--again", arguments.tuning.again, "Also measure what the cache has");
}

void print(const Json& json) {
  fmt::println("{}", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

int run(int count, char** words) {
  CLI::App app("Runs the Mixture-of-Experts layers of FP4 models.", "moe4");
  app.set_version_flag("--version", std::string(build_info().version));
  app.require_subcommand(0, 1);
  Arguments arguments;
  Verb verb = nullptr;
  define_verbs(app, arguments, verb);
  try {
    app.parse(count, words);
    if (verb == nullptr) {
      fmt::print(stderr, "{}", app.help());
      return kBadUsage;
    }
    arguments.options.engine.activations = parse<Precision>(arguments.activations);
    const Json result = verb(arguments);
    if (arguments.json) print(result);
    return result.value("ok", true) ? 0 : kFailure;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  } catch (const std::exception& error) {
    if (arguments.json) print({{"ok", false}, {"error", error.what()}});
    fmt::println(stderr, "moe4: {}", error.what());
    return kFailure;
  }
}

}  // namespace
}  // namespace moe4::cli

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only if printing fails.
  return moe4::cli::run(count, words);
}
