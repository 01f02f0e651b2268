find_package(CLI11 REQUIRED)
find_package(ggml REQUIRED)

add_executable(moe4_against_ggml)
moe4_add_folders(moe4_against_ggml .)
target_link_libraries(moe4_against_ggml PRIVATE moe4 moe4_internal CLI11::CLI11 ggml::ggml)
