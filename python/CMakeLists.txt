find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)
find_package(dlpack REQUIRED)

# In split mode one module serves every Python from 3.11 on.
nanobind_add_module(_native BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 NB_DOMAIN moe4
                    NOMINSIZE NB_SUPPRESS_WARNINGS)
moe4_add_folders(_native binding)
target_link_libraries(_native PRIVATE moe4 moe4_internal dlpack::dlpack)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${MOE4_TREE}
                                         INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
install(TARGETS _native DESTINATION .)

# Links make the build's package importable, and keep it up with edits.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/moe4 moe4/*)
list(REMOVE_ITEM modules __pycache__)
file(MAKE_DIRECTORY ${MOE4_TREE})
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/moe4/${module} ${MOE4_TREE}/${module} SYMBOLIC)
endforeach()
