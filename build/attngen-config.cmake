# For find_package(attngen CONFIG). It lies in lib/cmake/attngen of a library folder, which may be moved.
#
#   attngen::attngen   the shared library and attngen.h
#   attngen_SMS        the SMs that it has kernels for

if(CMAKE_VERSION VERSION_LESS 3.19)
  set(attngen_FOUND FALSE)
  set(attngen_NOT_FOUND_MESSAGE "attngen needs CMake 3.19 or later.")
  return()
endif()

function(_attngen_import)
  get_filename_component(folder "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  set(path "${folder}/manifest.json")
  if(EXISTS "${path}")
    # Each build of the library has a file name of its own.
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" manifest)
  endif()
  string(JSON library ERROR_VARIABLE error GET "${manifest}" library path)
  string(JSON expected ERROR_VARIABLE error GET "${manifest}" library sha256)
  set(checksum "")
  if(library AND EXISTS "${folder}/${library}" AND EXISTS "${folder}/include/attngen.h")
    file(SHA256 "${folder}/${library}" checksum)
  endif()
  if(NOT checksum OR NOT checksum STREQUAL expected)
    set(attngen_FOUND FALSE PARENT_SCOPE)
    set(attngen_NOT_FOUND_MESSAGE
      "The library in ${folder} is damaged. Run gen-kernels again, or reinstall attngen-kernels." PARENT_SCOPE)
    return()
  endif()

  string(JSON sms GET "${manifest}" sms)
  string(REGEX MATCHALL "[0-9]+" sms "${sms}")
  set(attngen_SMS "${sms}" PARENT_SCOPE)

  if(NOT TARGET attngen::attngen)
    get_filename_component(soname "${library}" NAME)
    add_library(attngen::attngen SHARED IMPORTED)
    set_target_properties(attngen::attngen PROPERTIES
      IMPORTED_LOCATION "${folder}/${library}" IMPORTED_SONAME "${soname}"
      INTERFACE_INCLUDE_DIRECTORIES "${folder}/include")
  endif()
endfunction()

_attngen_import()
