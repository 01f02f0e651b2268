moe4_add_folders(moe4 . sm80 sm90)
target_compile_definitions(moe4_internal INTERFACE MOE4_WITH_CUDA)
target_link_libraries(moe4 PRIVATE CUDA::cudart_static)

# Compiles kernels for some targets, if there are any.
function(moe4_compile_kernels name architectures)
  if(NOT architectures)
    return()
  endif()
  add_library(moe4_${name} OBJECT ${ARGN})
  set_target_properties(moe4_${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(moe4_${name} SYSTEM PRIVATE ${MOE4_CUTLASS_INCLUDE_DIR})
  target_compile_options(moe4_${name} PRIVATE --expt-relaxed-constexpr --compress-mode=size)
  target_link_libraries(moe4_${name} PRIVATE moe4_internal)
  target_sources(moe4 PRIVATE $<TARGET_OBJECTS:moe4_${name}>)
endfunction()

# Also tells all code which targets, as MOE4_<NAME>_TARGETS.
function(moe4_add_kernels name architectures)
  string(TOUPPER ${name} upper)
  list(JOIN architectures "," joined)
  target_compile_definitions(moe4_internal INTERFACE MOE4_${upper}_TARGETS="${joined}")
  moe4_compile_kernels(${name} "${architectures}" ${ARGN})
endfunction()

# Writes a source for each of a backend's tile shapes, so that they compile in parallel.
function(moe4_tile_instances backend result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${backend}/tiles.hpp)
  file(READ ${backend}/tiles.hpp header)
  string(REGEX MATCHALL "TileShape{" shapes "${header}")
  list(LENGTH shapes count)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    configure_file(instance.cu.in ${backend}_${index}.cu @ONLY)
    list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${backend}_${index}.cu)
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

file(GLOB shared_kernels CONFIGURE_DEPENDS *.cu streaming/*.cu)
moe4_tile_instances(sm80 sm80_instances)
moe4_add_kernels(sm80 "${MOE4_PORTABLE_ARCHITECTURES}" ${shared_kernels} ${sm80_instances})

file(GLOB sm90_kernels CONFIGURE_DEPENDS sm90/*.cu)
moe4_tile_instances(sm90 sm90_instances)
moe4_add_kernels(sm90 "${MOE4_SM90_ARCHITECTURES}" ${sm90_kernels} ${sm90_instances})

add_subdirectory(blackwell)
