find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising the tests' own code further would take longer than it saves.
add_compile_options(-Og)

add_executable(moe4_tests)
moe4_add_folders(moe4_tests .)
target_link_libraries(moe4_tests PRIVATE moe4 moe4_internal nlohmann_json::nlohmann_json
                                         GTest::gmock_main)
# The fetched GoogleTest needs the C++ runtime that came with it.
target_link_directories(moe4_tests PRIVATE ${PROJECT_BINARY_DIR}/dependencies/lib)
gtest_discover_tests(moe4_tests DISCOVERY_MODE PRE_TEST)

add_subdirectory(conformance)
