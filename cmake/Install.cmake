# The library, its headers, the command, and what find_package(moe4) reads. A wheel holds them all.
include(CMakePackageConfigHelpers)

install(TARGETS moe4 EXPORT moe4 INCLUDES DESTINATION include)
install(TARGETS moe4_command)
install(DIRECTORY include/moe4 DESTINATION include)
install(EXPORT moe4 NAMESPACE moe4:: FILE moe4Config.cmake DESTINATION lib/cmake/moe4)
write_basic_package_version_file(moe4ConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moe4ConfigVersion.cmake DESTINATION lib/cmake/moe4)
