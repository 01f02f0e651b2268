cmake_minimum_required(VERSION 4.1)
project(moe4 VERSION 0.1.0 LANGUAGES CXX)

option(MOE4_CUDA "Build the CUDA backends" ON)
option(MOE4_PYTHON "Build the Python package" ON)
option(MOE4_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The build lays its products out as the wheel does, so that PYTHONPATH=<build>/python works.
set(MOE4_TREE ${PROJECT_BINARY_DIR}/python/moe4)
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(cmake/Dependencies.cmake)

add_library(moe4_fmt STATIC src/fmt_library.cpp)
set_target_properties(moe4_fmt PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(moe4_fmt SYSTEM PUBLIC
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)

# What the library, the command, the binding and the tests all compile with.
add_library(moe4_internal INTERFACE)
target_include_directories(moe4_internal INTERFACE include src)
target_link_libraries(moe4_internal INTERFACE moe4_fmt Threads::Threads)
target_compile_options(moe4_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fopenmp-simd>)

add_library(moe4 SHARED)
add_library(moe4::moe4 ALIAS moe4)
target_include_directories(moe4 PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(moe4 PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${MOE4_TREE}/lib)
target_compile_features(moe4 PUBLIC cxx_std_20)
target_link_libraries(moe4 PRIVATE moe4_internal nlohmann_json::nlohmann_json)
target_link_options(moe4 PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)

# Adds every .cpp of the named folders, so that a new file needs no entry here.
function(moe4_add_folders target)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  target_sources(${target} PRIVATE ${sources})
endfunction()

moe4_add_folders(moe4 src/format src/checkpoint src/layer src/tuning src/device src/backends
                 src/backends/reference)

add_subdirectory(src/backends/cpu)

if(MOE4_CUDA)
  include(cmake/Cuda.cmake)
  add_subdirectory(src/backends/cuda)
endif()

include(cmake/BuildInfo.cmake)

find_package(CLI11 REQUIRED)
add_executable(moe4_command)
moe4_add_folders(moe4_command src/cli)
target_link_libraries(moe4_command PRIVATE moe4 moe4_internal CLI11::CLI11
                                           nlohmann_json::nlohmann_json)
set_target_properties(moe4_command PROPERTIES OUTPUT_NAME moe4 INSTALL_RPATH $ORIGIN/../lib
                                              RUNTIME_OUTPUT_DIRECTORY ${MOE4_TREE}/bin)

include(cmake/Install.cmake)

if(MOE4_PYTHON)
  add_subdirectory(python)
endif()

if(MOE4_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND MOE4_TESTS)
  add_subdirectory(tests/fuzz)
endif()

if(DEFINED ggml_ROOT)
  add_subdirectory(bench/cpu)
endif()
