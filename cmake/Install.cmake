# Install rules for the C++ library, for find_package(sparsemla).

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sparsemla)
install(TARGETS sparsemla EXPORT sparsemla-targets)
install(DIRECTORY include/sparsemla TYPE INCLUDE)
install(FILES LICENSE NOTICE TYPE DOC)
install(EXPORT sparsemla-targets NAMESPACE sparsemla:: DESTINATION ${package_folder})

configure_package_config_file(cmake/sparsemla-config.cmake.in sparsemla-config.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(sparsemla-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sparsemla-config.cmake ${PROJECT_BINARY_DIR}/sparsemla-config-version.cmake
  DESTINATION ${package_folder})
