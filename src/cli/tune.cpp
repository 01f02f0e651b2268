#include "cli/subject.hpp"
#include "layer/engine_state.hpp"

namespace moe4::cli {

Json tune(const Arguments& arguments) {
  Subject subject = load_subject(arguments);
  TuneOptions options = arguments.tuning;
  options.progress = terminal_progress();
  const TuneReport report = subject.layer.tune(options);

  subject.report["buckets"] = Json::array();
  arguments.say("{:>7} {:>11} {:>11}  {}", "tokens", "us", "default's", "tactic");
  for (const TunedBucket& bucket : report.buckets) {
    const auto time_of = [&](const std::string& tactic) {
      const auto found = bucket.microseconds.find(tactic);
      return found == bucket.microseconds.end() ? "-" : fmt::format("{:.1f}", found->second);
    };
    arguments.say("{:7} {:>11} {:>11}  {}", bucket.tokens, time_of(bucket.tactic),
                  time_of(bucket.default_tactic), bucket.tactic);
    subject.report["buckets"].push_back({{"tokens", bucket.tokens},
                                         {"tactic", bucket.tactic},
                                         {"default_tactic", bucket.default_tactic},
                                         {"microseconds", bucket.microseconds}});
  }
  warn(report.warnings);
  const std::string file = subject.layer.engine().state().tactics->cache().file();
  arguments.say("\nTuned in {:.2f} s. A dash means tuned before, or only one candidate.",
                report.seconds);
  if (!file.empty()) arguments.say("Cache: {}", file);
  subject.report.update(
      {{"seconds", report.seconds}, {"cache", file}, {"warnings", report.warnings}});
  return subject.report;
}

}  // namespace moe4::cli
