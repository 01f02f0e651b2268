# Only Highway's headers, so that the library needs no other at run time.
find_path(MOE4_HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)

add_library(moe4_cpu OBJECT)
moe4_add_folders(moe4_cpu .)
target_include_directories(moe4_cpu SYSTEM PRIVATE ${MOE4_HIGHWAY_INCLUDE_DIR})
target_compile_definitions(moe4_cpu PRIVATE HWY_HEADER_ONLY)
# A token's bits must not depend on which products the compiler chose to fuse in each tile.
target_compile_options(moe4_cpu PRIVATE -ffp-contract=off)
target_link_libraries(moe4_cpu PRIVATE moe4_internal)
target_link_libraries(moe4 PRIVATE moe4_cpu)
# The pool's threads last as long as the process, and so must their code.
target_link_options(moe4 PRIVATE LINKER:-z,nodelete)
