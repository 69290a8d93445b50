# Builds libattngen, and the shim that Python loads, from the sources that gen-kernels puts beside this file.
cmake_minimum_required(VERSION 3.25)
project(attngen LANGUAGES CXX)

set(kernel_list "${PROJECT_SOURCE_DIR}/generated/kernels.txt")
if(NOT EXISTS "${kernel_list}")
  message(FATAL_ERROR "No sources here. Run `gen-kernels --generate-only`, and build the folder it names.")
endif()

find_program(ATTNGEN_NVCC nvcc HINTS "${CMAKE_CUDA_COMPILER}/.." "$ENV{CUDA_HOME}/bin" REQUIRED)
set(ATTNGEN_NVCC_FLAGS "$ENV{CUDAFLAGS}" CACHE STRING "More flags for nvcc")
set(ATTNGEN_CUBIN_DIR "" CACHE PATH "Where this compiler's cubins are kept; by default in the build folder")
set(ATTNGEN_TVM_FFI_DIR "" CACHE PATH "The installed tvm_ffi package; without it the shim is not built")
set(ATTNGEN_NAME_SUFFIX "" CACHE STRING "Added to both libraries' names, so that several can share a process")
if(NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER "$ENV{CMAKE_CUDA_COMPILER_LAUNCHER}")
endif()

include(nvcc.cmake)
attngen_find_cuda_include(cuda_include)
attngen_add_cubins("${kernel_list}" cubin_dir cubins)

function(attngen_set_up target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(${target} SYSTEM PRIVATE "${cuda_include}")
  target_compile_options(${target} PRIVATE -O2 -Wall -Wextra)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    target_compile_options(${target} PRIVATE -Wno-dangling-reference)  # it suspects every kernel found by a key
  endif()
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# With its own hidden copy of libstdc++, a library loads beside whichever one torch has brought.
# Not so libgcc: its interface is stable, and a static copy would call for a newer glibc.
include(CheckLinkerFlag)
set(own_runtime -static-libstdc++)
check_linker_flag(CXX "${own_runtime}" ATTNGEN_HAS_STATIC_RUNTIME)

function(attngen_add_library target)
  add_library(${target} SHARED ${ARGN})
  attngen_set_up(${target})
  set(exports "${PROJECT_SOURCE_DIR}/exports.map")
  target_link_options(${target} PRIVATE "LINKER:--gc-sections" "LINKER:--strip-debug"
    "SHELL:-Xlinker \"--version-script=${exports}\"" "$<$<BOOL:${ATTNGEN_HAS_STATIC_RUNTIME}>:${own_runtime}>")
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME "${target}${ATTNGEN_NAME_SUFFIX}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN" LINK_DEPENDS "${exports}")
endfunction()

add_library(attngen_cubins OBJECT generated/cubins.cpp ${cubins})
attngen_set_up(attngen_cubins)
target_compile_definitions(attngen_cubins PRIVATE "CUBIN_DIR=\"${cubin_dir}\"")
set_source_files_properties(generated/cubins.cpp PROPERTIES OBJECT_DEPENDS "${cubins}")
set_target_properties(attngen_cubins PROPERTIES CXX_COMPILER_LAUNCHER "")  # caches cannot see into .incbin

attngen_read_lines("${PROJECT_SOURCE_DIR}/generated/host_sources.txt" host_sources)
set(binding_sources ${host_sources})
list(FILTER binding_sources INCLUDE REGEX "^binding/")
list(FILTER host_sources EXCLUDE REGEX "^binding/|^generated/cubins")

# Each of these folders is compiled as one unit, which instantiates what its files share just once. CMake's own
# unity files hold absolute paths, which a compiler cache would take for other code in every output folder.
foreach(folder IN ITEMS attention cache generation host indexer mla)
  set(members ${host_sources})
  list(FILTER members INCLUDE REGEX "^${folder}/")
  if(members)
    set(unit "${PROJECT_BINARY_DIR}/units/${folder}.cpp")
    list(REMOVE_ITEM host_sources ${members})
    list(PREPEND host_sources "${unit}")
    list(JOIN members ">\n#include <" members)
    file(CONFIGURE OUTPUT "${unit}" CONTENT "#include <${members}>\n")
  endif()
endforeach()

# Apart from the library, so that the host code need not wait for the kernels.
add_library(attngen_host OBJECT ${host_sources})
attngen_set_up(attngen_host)

# Parsing these is half of a host file's time. A compiler cache would pass by every file that used the result.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  target_precompile_headers(attngen_host PRIVATE
    <algorithm> <cmath> <mutex> <optional> <sstream> <stdexcept> <string> <vector>)
  set(shares_headers TRUE)
endif()

attngen_add_library(attngen $<TARGET_OBJECTS:attngen_host> $<TARGET_OBJECTS:attngen_cubins>)
target_include_directories(attngen INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(attngen PRIVATE ${CMAKE_DL_LIBS} -pthread)
target_link_options(attngen PRIVATE "LINKER:--no-undefined")

if(ATTNGEN_TVM_FFI_DIR)
  attngen_add_library(attngen_ffi ${binding_sources})
  target_include_directories(attngen_ffi SYSTEM PRIVATE "${ATTNGEN_TVM_FFI_DIR}/include")
  target_link_libraries(attngen_ffi PRIVATE attngen "${ATTNGEN_TVM_FFI_DIR}/lib/libtvm_ffi.so")
  target_link_options(attngen_ffi PRIVATE "LINKER:--no-undefined")
  if(shares_headers)
    target_precompile_headers(attngen_ffi REUSE_FROM attngen_host)
  endif()
endif()
