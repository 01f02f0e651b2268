moe4_add_folders(moe4 .)
target_compile_definitions(moe4_internal INTERFACE MOE4_WITH_CUDA)
target_link_libraries(moe4 PRIVATE CUDA::cudart_static)
