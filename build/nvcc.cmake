# Kernels are compiled to cubins by plain commands: CMake's CUDA language would make slower object files.

function(attngen_read_lines path result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(STRINGS "${path}" lines)
  set(${result} "${lines}" PARENT_SCOPE)
endfunction()

# Asks nvcc where its headers are, as it may be a wrapper script or a link.
function(attngen_find_cuda_include result)
  execute_process(COMMAND "${ATTNGEN_NVCC}" --dryrun -E -x cu /dev/null
    OUTPUT_VARIABLE steps ERROR_VARIABLE steps)
  string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" match "${steps}")
  find_path(folder cuda.h HINTS "${CMAKE_MATCH_1}" NO_CACHE)
  if(NOT folder)
    message(FATAL_ERROR "${ATTNGEN_NVCC} has no cuda.h. Install the CUDA runtime's headers.\n${steps}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Each line of the list has a kernel's name, its architecture and its cubin's file name. That name holds a
# digest of the kernel's sources, and the folder's one of the compiler, so the commands depend on no file.
function(attngen_add_cubins kernel_list folder_result cubins_result)
  set(folder "${ATTNGEN_CUBIN_DIR}")
  execute_process(COMMAND "${ATTNGEN_NVCC}" --version OUTPUT_VARIABLE version)
  string(REGEX MATCH "release ([0-9.]+)" match "${version}")
  set(release "${CMAKE_MATCH_1}")
  if(NOT folder)
    string(MD5 compiler "${version} ${ATTNGEN_NVCC_FLAGS}")
    set(folder "${PROJECT_BINARY_DIR}/cubins/${compiler}")
  endif()
  file(MAKE_DIRECTORY "${folder}")
  attngen_read_lines("${kernel_list}" lines)
  foreach(line IN LISTS lines)
    string(REPLACE " " ";" fields "${line}")
    list(POP_FRONT fields name arch cubin)
    add_custom_command(OUTPUT "${folder}/${cubin}"
      COMMAND "${CMAKE_COMMAND}" "-DLAUNCHER=${CMAKE_CUDA_COMPILER_LAUNCHER}" "-DNVCC=${ATTNGEN_NVCC}"
        "-DFLAGS=${ATTNGEN_NVCC_FLAGS}" "-DSOURCE=generated/kernels/${name}.cu" "-DARCH=${arch}"
        "-DRELEASE=${release}" "-DCUBIN=${folder}/${cubin}" -P compile_kernel.cmake
      WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" COMMENT "${name}" VERBATIM)
    list(APPEND cubins "${folder}/${cubin}")
  endforeach()
  set(${folder_result} "${folder}" PARENT_SCOPE)
  set(${cubins_result} "${cubins}" PARENT_SCOPE)
endfunction()
