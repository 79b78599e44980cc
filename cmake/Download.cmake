# The fall-back for a dependency that is not installed.

include_guard()

# Downloads a CMake project, checks its hash and adds it to the build, or stops with `remedy`.
# An archive that already lies at downloads/<name>.tar.gz in the build folder is used as it is.
function(sparsemla_add_download name url sha256 remedy)
  set(folder ${PROJECT_BINARY_DIR}/downloads/${name})
  set(archive ${folder}.tar.gz)
  if(NOT EXISTS ${folder})
    if(NOT EXISTS ${archive})
      message(STATUS "${name} is not installed: downloading ${url}")
      file(DOWNLOAD ${url} ${archive} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
      list(POP_FRONT status code)
      if(code)
        file(REMOVE ${archive})
        message(FATAL_ERROR "${name} is not installed, and its download failed: ${status}. ${remedy}")
      endif()
    endif()
    file(SHA256 ${archive} found)
    if(NOT found STREQUAL sha256)
      message(FATAL_ERROR "${archive} has SHA-256 ${found}, not ${sha256}. Delete it and try again. ${remedy}")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder})
  endif()

  file(GLOB source ${folder}/*)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # So that the caller's variables override the project's options.
  set(CMAKE_POLICY_DEFAULT_CMP0126 NEW)
  set(BUILD_SHARED_LIBS OFF)
  add_subdirectory(${source} ${folder}-build EXCLUDE_FROM_ALL)
endfunction()
