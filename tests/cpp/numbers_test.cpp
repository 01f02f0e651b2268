#include "format/numbers.hpp"

#include <gtest/gtest.h>

namespace moe4 {
namespace {

TEST(Numbers, E2M1RoundsTiesToEvenAndSaturates) {
  for (const auto& [value, rounded] : {std::pair{0.25F, 0.0F},
                                       {0.75F, 1.0F},
                                       {1.25F, 1.0F},
                                       {1.75F, 2.0F},
                                       {2.5F, 2.0F},
                                       {3.5F, 4.0F},
                                       {5.0F, 4.0F},
                                       {100.0F, 6.0F}}) {
    EXPECT_EQ(decode_e2m1(encode_e2m1(value)), rounded);
    EXPECT_EQ(decode_e2m1(encode_e2m1(-value)), -rounded);
  }
}

TEST(Numbers, ScalesKeepTheirExtremes) {
  EXPECT_EQ(decode_e8m0(0), std::ldexp(1.0F, -127));
  EXPECT_EQ(decode_e8m0(254), std::ldexp(1.0F, 127));
  EXPECT_EQ(decode_e4m3(1), std::ldexp(1.0F, -9));
  EXPECT_EQ(decode_e4m3(0x7E), 448);
  EXPECT_TRUE(std::isnan(decode_e8m0(0xFF)));
  EXPECT_TRUE(std::isnan(decode_e4m3(0xFF)));
}

TEST(Numbers, EveryFiniteHalfSurvivesARoundTrip) {
  for (uint16_t bits = 0; bits <= 0x7C00; ++bits) ASSERT_EQ(encode_f16(decode_f16(bits)), bits);
}

}  // namespace
}  // namespace moe4
