# The C++ tests: one GoogleTest executable.

find_package(GTest REQUIRED)
include(GoogleTest)

sparsemla_sources(sources tests/cpp)
if(NOT sources)
  return()
endif()
add_executable(sparsemla_tests ${sources})
sparsemla_configure(sparsemla_tests)
target_compile_options(sparsemla_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(sparsemla_tests PRIVATE sparsemla GTest::gtest_main)
if(TARGET sparsemla_cpu)
  target_link_libraries(sparsemla_tests PRIVATE hwy::hwy)  # To force each SIMD target.
endif()
gtest_discover_tests(sparsemla_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
