cmake_minimum_required(VERSION 3.22)
include(cmake/Missing.cmake)
sievelet_check_for_compiler()
project(sievelet VERSION 0.1.0 LANGUAGES CXX)

option(SIEVELET_CUDA "Build the GPU back end if nvcc is found" ON)
option(SIEVELET_PYTHON "Build the Python extension" OFF)
option(SIEVELET_TESTS "Build the C++ tests and examples" OFF)
option(SIEVELET_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(SIEVELET_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

# The build tree is laid out as an installation is, so that either can be moved as a whole.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_BINDIR}")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

add_subdirectory(src)
add_subdirectory(cli)
if(SIEVELET_PYTHON)
  add_subdirectory(python/native)
endif()
if(SIEVELET_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
endif()

include(CMakePackageConfigHelpers)
set(config_directory "${CMAKE_INSTALL_LIBDIR}/cmake/sievelet")
write_basic_package_version_file(sieveletConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT sievelet NAMESPACE sievelet:: FILE sieveletConfig.cmake
        DESTINATION "${config_directory}")
install(FILES "${PROJECT_BINARY_DIR}/sieveletConfigVersion.cmake" DESTINATION "${config_directory}")
