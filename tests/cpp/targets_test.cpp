#include "device/targets.hpp"

#include <gmock/gmock.h>

namespace moe4 {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

DeviceInfo gpu(int capability) { return {.device = {DeviceKind::cuda}, .capability = capability}; }

std::vector<int> served_by(std::string_view targets) {
  std::vector<int> served;
  for (const int capability : {75, 80, 86, 89, 90, 100, 103, 110, 120, 121, 130}) {
    if (!code_refusal(targets, gpu(capability))) served.push_back(capability);
  }
  return served;
}

TEST(Targets, MachineCodeRunsOnLaterMinorVersionsOnly) {
  EXPECT_THAT(served_by("80-real"), ElementsAre(80, 86, 89));
  EXPECT_THAT(served_by("86-real"), ElementsAre(86, 89));
}

TEST(Targets, ArchitectureSpecificCodeRunsOnOneGpuEvenAsPtx) {
  EXPECT_THAT(served_by("90a"), ElementsAre(90));
  EXPECT_THAT(served_by("100a-virtual,120a-real"), ElementsAre(100, 120));
}

TEST(Targets, FamilyCodeStaysInItsFamilyEvenAsPtx) {
  EXPECT_THAT(served_by("100f"), ElementsAre(100, 103));
  EXPECT_THAT(served_by("103f-real,120f-real"), ElementsAre(103, 120, 121));
}

TEST(Targets, PlainPtxRunsOnEveryLaterGpu) {
  EXPECT_THAT(served_by("110-virtual"), ElementsAre(110, 120, 121, 130));
  EXPECT_THAT(served_by("120"), ElementsAre(120, 121, 130));
}

TEST(Targets, MachineCodeIsPreferredToNewerPtx) {
  EXPECT_EQ(code_capability("80-real,86-real,89-virtual", gpu(89)), 86);
  EXPECT_EQ(code_capability("80", gpu(90)), 80);
}

TEST(Targets, RefusalsBlameTheBuild) {
  EXPECT_THAT(code_refusal("", gpu(90)), Optional(HasSubstr("left out of this build")));
  EXPECT_THAT(code_refusal("90a-real", gpu(120)),
              Optional(HasSubstr("SM 12.0 in this build, only for sm_90a")));
  EXPECT_THAT(code_refusal("80", DeviceInfo{}), Optional(HasSubstr("CUDA device")));
}

}  // namespace
}  // namespace moe4
