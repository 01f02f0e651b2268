# Enables CUDA, and sets the targets that each group of kernels is compiled for:
#   MOE4_PORTABLE_ARCHITECTURES   all that were asked for
#   MOE4_SM90_ARCHITECTURES       those with wgmma; may be empty
#   MOE4_BLACKWELL_ARCHITECTURES  those with block-scaled MMA; may be empty
include(${CMAKE_CURRENT_LIST_DIR}/CudaTargets.cmake)

set(request native)
if(CMAKE_CUDA_ARCHITECTURES)
  set(request ${CMAKE_CUDA_ARCHITECTURES})
elseif(DEFINED ENV{CUDAARCHS})
  set(request $ENV{CUDAARCHS})
endif()
set(MOE4_CUDA_ARCHITECTURES "${request}" CACHE STRING
    "native (the GPUs present, or all if there is none), all, or capabilities such as 80;90")

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Installing nvcc from NVIDIA's wheels (MOE4_CUDA=OFF builds for the CPU alone)")
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  set(wheels ${PROJECT_BINARY_DIR}/nvcc)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip install --quiet --upgrade --no-warn-conflicts
            --target ${wheels} "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.2"
    COMMAND_ERROR_IS_FATAL ANY)
  # nvcc and CMake expect a toolkit's layout, which wheels cannot hold, having no links.
  set(toolkit ${wheels}/nvidia/cu13)
  file(CREATE_LINK lib ${toolkit}/lib64 SYMBOLIC)
  file(CREATE_LINK libcudart.so.13 ${toolkit}/lib/libcudart.so SYMBOLIC)
  set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc CACHE FILEPATH "" FORCE)
endif()

set(CMAKE_CUDA_ARCHITECTURES 80)  # For CMake's check of the compiler.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# Otherwise a runtime in the system's folders would be preferred to this nvcc's own.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit 12.8 REQUIRED)
find_path(MOE4_CUTLASS_INCLUDE_DIR cute/config.hpp REQUIRED)

set(request ${MOE4_CUDA_ARCHITECTURES})
if(request STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" request "${present}")
  if(failed OR NOT request)
    set(request all)
  endif()
endif()
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
moe4_cuda_targets(targets "${request}" "${known}" ${CMAKE_CUDA_COMPILER_VERSION})
message(STATUS "CUDA targets: ${targets}")

set(CMAKE_CUDA_ARCHITECTURES ${targets})
set(MOE4_PORTABLE_ARCHITECTURES ${targets})
set(MOE4_SM90_ARCHITECTURES ${targets})
list(FILTER MOE4_SM90_ARCHITECTURES INCLUDE REGEX "^90a-")
set(MOE4_BLACKWELL_ARCHITECTURES ${targets})
list(FILTER MOE4_BLACKWELL_ARCHITECTURES INCLUDE REGEX "^1[02][0-9][af]-")
