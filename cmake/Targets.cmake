# What every target of the project shares.

# Sets `result` to the sources in and below the given folders.
function(sparsemla_sources result)
  set(patterns)
  foreach(folder IN LISTS ARGN)
    list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
    if(SPARSEMLA_HAVE_CUDA)
      list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.cu)
    endif()
  endforeach()
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${patterns})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

function(sparsemla_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_SCAN_FOR_MODULES OFF
    POSITION_INDEPENDENT_CODE ON INSTALL_RPATH_USE_LINK_PATH ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:sparsemla,SPARSEMLA_DEFINITIONS>)

  # CXX_STANDARD would pass on to CUDA, where CMake 3.25 rejects 20.
  # Designated initialisers leave fields at their defaults on purpose.
  set(flags -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
  if(SPARSEMLA_STRICT)
    list(APPEND flags -Werror)
  endif()
  if(SPARSEMLA_QUICK)
    list(APPEND flags -O1)
  endif()
  if(SPARSEMLA_SANITIZE)
    list(APPEND flags -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
    target_link_options(${target} PUBLIC -fsanitize=address,undefined)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# For the code that every call runs through, which clears and copies many small structs. GCC would use x86's string
# instructions for that, and these are slow to start.
function(sparsemla_avoid_string_instructions target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-mstringop-strategy=libcall>")
  endif()
endfunction()

# Parsing headers is most of a build without CUDA. A strict build goes without, so that it notices a missing include
# and ccache can serve it.
function(sparsemla_precompile target)
  if(NOT SPARSEMLA_HAVE_CUDA AND NOT SPARSEMLA_STRICT AND NOT SPARSEMLA_SANITIZE)
    target_precompile_headers(${target} PRIVATE <algorithm> <cmath> <numeric> <span> ${ARGN})
  endif()
endfunction()

# Compiles the given sources as a target of their own, so that they can have their own flags, into the library.
function(sparsemla_add_part target)
  add_library(${target} OBJECT ${ARGN})
  sparsemla_configure(${target})
  target_sources(sparsemla PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# Defines a macro in every target of the project.
function(sparsemla_define name)
  set_property(TARGET sparsemla APPEND PROPERTY SPARSEMLA_DEFINITIONS ${name})
endfunction()
