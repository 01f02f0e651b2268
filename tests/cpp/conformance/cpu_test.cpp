// The cpu backend's threads.
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/wait.h>

#include <cfenv>
#include <climits>
#include <fstream>
#include <future>
#include <thread>

#include "device/processors.hpp"
#include "harness.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

Subject on_threads(int threads, const LayerSpec& spec) {
  Target target{"cpu", {.backend = "cpu"}, describe({})};
  target.device.multiprocessors = threads;
  return {target, random_weights(spec)};
}

TEST(Cpu, SameBitsForAnyThreadCount) {
  for (const Format format : kFormats) {
    const LayerSpec spec = small_spec(format, 7, 4, 416, 224);
    const Subject one = on_threads(1, spec);
    for (const int threads : {2, 3, 16}) {
      const Subject several = on_threads(threads, spec);
      for (const int64_t tokens : {1, 200}) {
        Call call = Call::random(spec, tokens);
        call.dtype = DType::f32;
        for (const std::string& tactic : one.tactics(call)) {
          EXPECT_TRUE(several.run(call, tactic).same_bits(one.run(call, tactic)))
              << one.label(call, tactic) << threads << " threads";
        }
      }
    }
  }
}

TEST(Cpu, WorkersShareTheCallersFloatingPointMode) {
  const LayerSpec spec = small_spec(Format::mxfp4);
  const Subject one = on_threads(1, spec);
  const Subject several = on_threads(4, spec);
  Call call = Call::random(spec, 500);
  call.dtype = DType::f32;
  const Table nearest = several.run(call);
  std::fesetround(FE_UPWARD);
  const std::array upward{one.run(call), several.run(call)};
  std::fesetround(FE_TONEAREST);
  EXPECT_FALSE(upward[0].same_bits(nearest));
  EXPECT_TRUE(upward[0].same_bits(upward[1]));
}

TEST(Cpu, RunsOnSeveralThreadsAfterAForkInMidCall) {
  const Subject subject = on_threads(3, small_spec(Format::mxfp4));
  const Call call = Call::random(subject.spec(), 40);
  const Table before = subject.run(call);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) std::ignore = subject.run(call);
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      const bool same = subject.run(call).same_bits(before);
      const auto threads =
          std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
      _exit(same && threads >= 3 ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

TEST(Cpu, ThreadsFollowTheAffinityMaskAndTheEnvironment) {
  unsetenv("MOE4_NUM_THREADS");
  unsetenv("OMP_NUM_THREADS");
  const auto threads_with = [](const char* name, const char* value) {
    setenv(name, value, /*replace=*/1);
    const int threads = describe({}).multiprocessors;
    unsetenv(name);
    return threads;
  };
  EXPECT_THAT([&] { threads_with("MOE4_NUM_THREADS", "4 or 5"); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("MOE4_NUM_THREADS is '4 or 5'")));
  EXPECT_EQ(threads_with("MOE4_NUM_THREADS", "37"), 37);
  EXPECT_EQ(threads_with("OMP_NUM_THREADS", "1,4"), 1);
  EXPECT_EQ(threads_with("OMP_NUM_THREADS", "100000"), cpu_threads());
  auto pinned = std::async(std::launch::async, [] {
    cpu_set_t here{};
    CPU_SET(sched_getcpu(), &here);
    sched_setaffinity(0, sizeof here, &here);
    return cpu_threads();
  });
  EXPECT_EQ(pinned.get(), 1);
}

int quota_of(std::initializer_list<std::pair<const char*, const char*>> files) {
  const std::filesystem::path root = testing::TempDir() + "moe4_quota_" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const int quota = cpu_quota(root);
  remove_all(root);
  return quota;
}

TEST(Cpu, QuotaIsTheTightestOfTheControlGroups) {
  EXPECT_EQ(quota_of({}), INT_MAX);
  EXPECT_EQ(quota_of({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "50000 100000\n"}}),
            1);
  EXPECT_EQ(quota_of({{"proc/self/cgroup", "0::/pods/one\n"},
                      {"sys/fs/cgroup/pods/cpu.max", "450000 100000\n"},
                      {"sys/fs/cgroup/pods/one/cpu.max", "max 100000\n"}}),
            4);
  EXPECT_EQ(quota_of({{"proc/self/cgroup", "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"},
                      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n"},
                      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}),
            3);
}

}  // namespace
}  // namespace moe4::conformance
