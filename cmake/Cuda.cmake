# Enables CUDA and chooses the targets to compile for.
set(MOE4_CUDA_ARCHITECTURES "90a-real" CACHE STRING "CUDA targets, as in CUDA_ARCHITECTURES")
set(CMAKE_CUDA_ARCHITECTURES ${MOE4_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_path(MOE4_CUTLASS_INCLUDE_DIR cute/config.hpp REQUIRED)
