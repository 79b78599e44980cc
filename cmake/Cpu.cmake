# The cpu back end and its dependencies.

include(${CMAKE_CURRENT_LIST_DIR}/Download.cmake)

set(without_cpu "or configure with -DSPARSEMLA_CPU=OFF, which leaves only the slow reference back end for the CPU.")

find_package(Threads REQUIRED)

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  set(HWY_ENABLE_CONTRIB OFF)
  set(HWY_ENABLE_EXAMPLES OFF)
  set(HWY_ENABLE_INSTALL OFF)
  set(HWY_ENABLE_TESTS OFF)
  sparsemla_add_download(Highway https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
    566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e
    "Install Highway 1.0.3 or later (apt install libhwy-dev), ${without_cpu}")
  add_library(hwy::hwy ALIAS hwy)
endif()

sparsemla_sources(sources src/backends/cpu)
sparsemla_add_part(sparsemla_cpu ${sources})
sparsemla_precompile(sparsemla_cpu src/backends/backend.h)
# Only Highway's headers are used, so that what is built stands alone.
target_include_directories(sparsemla_cpu SYSTEM PRIVATE $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(sparsemla PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
sparsemla_define(SPARSEMLA_WITH_CPU)
