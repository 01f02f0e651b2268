# What moe4::build_info() reports. Tuning results are kept only while the kernel version holds.
file(GLOB_RECURSE kernel_sources src/backends/* src/format/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_sources})
set(digest "")
foreach(source IN LISTS kernel_sources)
  file(SHA1 ${source} one)
  string(SHA1 digest "${digest}${one}")
endforeach()
string(SUBSTRING ${digest} 0 12 digest)

list(JOIN MOE4_PORTABLE_ARCHITECTURES , targets)
set_property(SOURCE src/device/build_info.cpp PROPERTY COMPILE_DEFINITIONS
  MOE4_VERSION="${PROJECT_VERSION}" MOE4_KERNEL_VERSION="${digest}"
  MOE4_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}" MOE4_CUDA_TARGETS="${targets}")
