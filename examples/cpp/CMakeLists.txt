# Builds against the installed library. From the repository's root:
#
#   cmake -S . -B build/library && cmake --build build/library
#   cmake --install build/library --prefix build/installed
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="$PWD/build/installed"
#   cmake --build build/example && build/example/decode_step

cmake_minimum_required(VERSION 3.22...3.31)
project(sparsemla_example LANGUAGES CXX)

find_package(sparsemla REQUIRED)
add_executable(decode_step decode_step.cc)
target_link_libraries(decode_step PRIVATE sparsemla::sparsemla)

# To run, this one needs a GPU and a library that was built with CUDA.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cuda_graph cuda_graph.cc)
  target_link_libraries(cuda_graph PRIVATE sparsemla::sparsemla CUDA::cudart_static)
endif()
