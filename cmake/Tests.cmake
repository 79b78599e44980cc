# The C++ tests: GoogleTest executables.

include(GoogleTest)
include(${CMAKE_CURRENT_LIST_DIR}/Download.cmake)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  sparsemla_add_download(GoogleTest https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
    81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2
    "Install it (apt install libgtest-dev), or configure with -DSPARSEMLA_TESTS=OFF.")
endif()

sparsemla_sources(sources tests/cpp)
add_executable(sparsemla_tests ${sources})
sparsemla_configure(sparsemla_tests)
target_compile_options(sparsemla_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
set_property(SOURCE tests/cpp/version_test.cc PROPERTY COMPILE_DEFINITIONS SPARSEMLA_VERSION_TEXT="${PROJECT_VERSION}")
target_link_libraries(sparsemla_tests PRIVATE sparsemla GTest::gtest_main)
gtest_discover_tests(sparsemla_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

# It replaces the library's calls of the CUDA runtime when it is linked, which only a static library allows.
get_target_property(library_type sparsemla TYPE)
if(SPARSEMLA_HAVE_CUDA AND library_type STREQUAL "STATIC_LIBRARY")
  sparsemla_sources(sources tests/launch_plans)
  add_executable(sparsemla_launch_plans ${sources})
  sparsemla_configure(sparsemla_launch_plans)
  target_compile_options(sparsemla_launch_plans PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_compile_definitions(sparsemla_launch_plans PRIVATE
    SPARSEMLA_GOLDEN_FILE="${PROJECT_SOURCE_DIR}/tests/launch_plans/golden.txt")
  target_link_options(sparsemla_launch_plans PRIVATE LINKER:--wrap=__cudaRegisterFunction)
  target_link_libraries(sparsemla_launch_plans PRIVATE sparsemla CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(sparsemla_launch_plans DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endif()
