# The extension module sparsemla._native.

sparsemla_sources(sources bindings)

set(components Interpreter Development.Module)
if(SKBUILD_SABI_COMPONENT)
  list(APPEND components ${SKBUILD_SABI_COMPONENT})
endif()
find_package(Python 3.10 REQUIRED COMPONENTS ${components})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# Lets the extension include a header that a Python package ships. The package is neither imported nor linked.
function(sparsemla_include_from distribution folder header)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${folder}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT EXISTS "${found}/${header}")
    message(FATAL_ERROR "The extension needs ${header}. Install it: ${Python_EXECUTABLE} -m pip install ${distribution}")
  endif()
  target_include_directories(_native SYSTEM PRIVATE ${found})
endfunction()

nanobind_add_module(_native STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN sparsemla ${sources})
sparsemla_configure(_native)
sparsemla_avoid_string_instructions(_native)
sparsemla_precompile(_native bindings/operation.h)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/bindings)
sparsemla_include_from(apache-tvm-ffi tvm_ffi/include dlpack/dlpack.h)
sparsemla_include_from(jaxlib jaxlib/include xla/ffi/api/c_api.h)
target_compile_definitions(_native PRIVATE SPARSEMLA_VERSION_TEXT="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE sparsemla)
if(SPARSEMLA_HAVE_CUDA)
  target_link_libraries(_native PRIVATE CUDA::cudart_static)
endif()
# The process may hold another CUDA runtime or Highway, so ours stay hidden.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
# A RUNPATH would hide the interpreter's RPATH, and load an older libstdc++ than a conda environment needs.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION sparsemla)
else()
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/sparsemla)
endif()
