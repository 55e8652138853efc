# Each dependency is an installed copy if there is one, and otherwise a pinned download.
include(FetchContent)

macro(sievelet_dependency name package repository tag)
  find_package(${name} CONFIG QUIET)
  if(NOT ${name}_FOUND)
    message(STATUS "${name} is not installed, so ${tag} is fetched. "
                   "To build without a network: sudo apt-get install ${package}")
    FetchContent_Declare(${name} GIT_REPOSITORY "https://github.com/${repository}.git"
                         GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_GetProperties(${name})
    if(NOT ${name}_POPULATED)
      FetchContent_Populate(${name})
      add_subdirectory("${${name}_SOURCE_DIR}" "${${name}_BINARY_DIR}" EXCLUDE_FROM_ALL)
    endif()
  endif()
endmacro()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(part TESTS EXAMPLES CONTRIB INSTALL)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()

find_package(OpenMP REQUIRED COMPONENTS CXX)
sievelet_dependency(hwy libhwy-dev google/highway 1.0.3)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
sievelet_dependency(nlohmann_json nlohmann-json3-dev nlohmann/json v3.11.3)
