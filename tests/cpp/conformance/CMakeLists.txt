find_package(rapidcheck REQUIRED)

add_executable(moe4_conformance)
moe4_add_folders(moe4_conformance .)
target_link_libraries(moe4_conformance PRIVATE moe4 moe4_internal GTest::gmock_main rapidcheck)
target_link_directories(moe4_conformance PRIVATE ${PROJECT_BINARY_DIR}/dependencies/lib)
# One process, so that all backends share each of the reference's results.
add_test(NAME conformance COMMAND moe4_conformance --gtest_brief=1)
