# The cpu back end and its dependencies.

include(${CMAKE_CURRENT_LIST_DIR}/Download.cmake)

set(without_cpu "or configure with -DSPARSEMLA_CPU=OFF, which leaves only the slow reference back end for the CPU.")

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_FOUND)
  message(FATAL_ERROR "The compiler has no OpenMP. Install it (for Clang, libomp-dev), ${without_cpu}")
endif()

find_package(hwy 1.0.3 CONFIG QUIET)
if(hwy_FOUND)
  target_link_libraries(sparsemla PRIVATE hwy::hwy)
else()
  set(HWY_ENABLE_CONTRIB OFF)
  set(HWY_ENABLE_EXAMPLES OFF)
  set(HWY_ENABLE_INSTALL OFF)
  set(HWY_ENABLE_TESTS OFF)
  sparsemla_add_download(Highway https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
    566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e
    "Install Highway 1.0.3 or later (apt install libhwy-dev), ${without_cpu}")
  add_library(hwy::hwy ALIAS hwy)
  set_property(TARGET hwy PROPERTY INTERFACE_SYSTEM_INCLUDE_DIRECTORIES
    $<TARGET_PROPERTY:hwy,INTERFACE_INCLUDE_DIRECTORIES>)
  target_sources(sparsemla PRIVATE $<TARGET_OBJECTS:hwy>)  # So that an installed library stands alone.
endif()

sparsemla_sources(sources src/backends/cpu)
sparsemla_add_part(sparsemla_cpu ${sources})
target_link_libraries(sparsemla_cpu PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
target_link_libraries(sparsemla PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
sparsemla_define(SPARSEMLA_WITH_CPU)
