# The parsers alone, built by Clang with libFuzzer's coverage and the sanitizers.
set(MOE4_FUZZ_SECONDS 600 CACHE STRING "How long each fuzz target runs")
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

add_library(moe4_parsers OBJECT EXCLUDE_FROM_ALL harness.cpp ../../src/layer/spec.cpp)
moe4_add_folders(moe4_parsers ${PROJECT_SOURCE_DIR}/src/checkpoint)
set(instruments -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(moe4_parsers PUBLIC ${instruments} -O1 -gline-tables-only)
target_compile_definitions(moe4_parsers PUBLIC _GLIBCXX_ASSERTIONS)
target_link_options(moe4_parsers PUBLIC ${instruments} LINKER:--wrap=mmap,--wrap=munmap)
target_link_libraries(moe4_parsers PUBLIC moe4_internal nlohmann_json::nlohmann_json)

add_custom_target(fuzz_seeds
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/python
          ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/seeds.py corpus)
add_custom_target(fuzz)

foreach(name config gguf safetensors tuning_cache)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(${name}_fuzzer PRIVATE moe4_parsers)
  add_custom_target(fuzz_${name} USES_TERMINAL
    COMMAND ${name}_fuzzer corpus/${name} -max_total_time=${MOE4_FUZZ_SECONDS} -timeout=10
            -rss_limit_mb=2048 -malloc_limit_mb=256 -print_final_stats=1)
  add_dependencies(fuzz_${name} fuzz_seeds)
  add_dependencies(fuzz fuzz_${name})
endforeach()
target_sources(tuning_cache_fuzzer PRIVATE ../../src/tuning/cache.cpp)
