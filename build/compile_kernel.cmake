# Compiles SOURCE for ARCH into CUBIN, with ptxas's report in CUBIN.log and both checksums in CUBIN.sha256.
# The cubin appears last and whole, so a killed build leaves nothing that looks finished.
if(EXISTS "${CUBIN}")
  return()
endif()

separate_arguments(flags UNIX_COMMAND "${FLAGS}")
if(LAUNCHER)
  list(PREPEND flags -c)  # ccache takes a command without it for a link, and passes it by
endif()
string(RANDOM LENGTH 8 token)
set(partial "${CUBIN}.${token}.partial")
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
file(SHA256 "${partial}" cubin_sum)
file(SHA256 "${CUBIN}.log" log_sum)
file(WRITE "${CUBIN}.sha256" "${cubin_sum} ${log_sum}")
file(RENAME "${partial}" "${CUBIN}")
