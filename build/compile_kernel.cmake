# Compiles SOURCE for ARCH into CUBIN, with ptxas's report in CUBIN.log and both checksums in CUBIN.sha256.
# RELEASE is that of NVCC. The cubin appears last and whole, so a killed build leaves nothing that looks finished.
#
# Under gen-kernels, the three files are taken from the store if they are there, and put there if not. A store
# that is damaged, full, read-only or pruned meanwhile costs a compilation, and never the build.
if(EXISTS "${CUBIN}")
  return()
endif()

string(RANDOM LENGTH 8 token)
set(partial "${CUBIN}.${token}.partial")

function(checksums result)
  file(SHA256 "${partial}" cubin_sum)
  file(SHA256 "${CUBIN}.log" log_sum)
  set(${result} "${cubin_sum} ${log_sum}" PARENT_SCOPE)
endfunction()

# Checks the copies, since the store may change at any time.
function(take_from_store stored result)
  set(${result} FALSE PARENT_SCOPE)
  file(COPY_FILE "${stored}" "${partial}" RESULT no_cubin)
  file(COPY_FILE "${stored}.log" "${CUBIN}.log" RESULT no_log)
  file(COPY_FILE "${stored}.sha256" "${CUBIN}.sha256" RESULT no_sums)
  if(NOT (no_cubin OR no_log OR no_sums))
    checksums(found)
    string(SHA256 found "${found}")
    file(SHA256 "${CUBIN}.sha256" expected)
    string(COMPARE EQUAL "${found}" "${expected}" is_intact)
    set(${result} ${is_intact} PARENT_SCOPE)
  endif()
  if(NOT is_intact)
    file(REMOVE "${partial}" "${CUBIN}.log" "${CUBIN}.sha256")
  endif()
endfunction()

if(DEFINED ENV{ATTNGEN_PRIVATE_SHELF})
  cmake_path(GET CUBIN FILENAME name)
  set(stored "$ENV{ATTNGEN_PRIVATE_SHELF}/${name}")
  # Waits for a build that is compiling the same kernel, but not for ever: that one may be suspended.
  execute_process(COMMAND "${CMAKE_COMMAND}" -E touch "${stored}.lock" RESULT_VARIABLE read_only ERROR_QUIET)
  if(NOT read_only)
    file(LOCK "${stored}.lock" TIMEOUT 60 RESULT_VARIABLE ignored)
  endif()
  take_from_store("${stored}" is_taken)
  if(is_taken)
    file(RENAME "${partial}" "${CUBIN}")
    return()
  endif()
endif()

separate_arguments(flags UNIX_COMMAND "${FLAGS}")
list(PREPEND flags -D__CUDA_RUNTIME_H__ -include prelude.cuh)  # the guard keeps out what that replaces
if(RELEASE STREQUAL "13.0")
  list(PREPEND flags -Xcicc=--discard_value_names=1)  # the same cubin, sooner. Other releases may lack the option
endif()
if(LAUNCHER)
  list(PREPEND flags -c)  # ccache takes a command without it for a link, and passes it by
endif()
execute_process(
  COMMAND ${LAUNCHER} "${NVCC}" -std=c++17 -O3 -DNDEBUG -Xptxas=-v -I. -Iinclude ${flags} -arch=${ARCH} -cubin
    "${SOURCE}" -o "${partial}"
  RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT status EQUAL 0)
  file(REMOVE "${partial}")
  message(NOTICE "${log}")
  message(FATAL_ERROR "nvcc failed on ${SOURCE}: ${status}")
endif()
if(log MATCHES "warning")
  message(NOTICE "${log}")
endif()

file(WRITE "${CUBIN}.log" "${log}")
checksums(sums)
file(WRITE "${CUBIN}.sha256" "${sums}")
if(DEFINED stored)
  file(COPY_FILE "${partial}" "${stored}" RESULT ignored)
  file(COPY_FILE "${CUBIN}.log" "${stored}.log" RESULT ignored)
  file(COPY_FILE "${CUBIN}.sha256" "${stored}.sha256" RESULT ignored)
endif()
file(RENAME "${partial}" "${CUBIN}")
