# The cpu back end and its dependencies.

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(hwy 1.0.3 CONFIG REQUIRED)

sparsemla_sources(sources src/backends/cpu)
sparsemla_add_part(sparsemla_cpu ${sources})
target_link_libraries(sparsemla_cpu PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
target_link_libraries(sparsemla PRIVATE hwy::hwy OpenMP::OpenMP_CXX Threads::Threads)
sparsemla_define(SPARSEMLA_WITH_CPU)
