# Enables CUDA if it is wanted and nvcc is there, and sets SIEVELET_HAS_CUDA.

# Before CMake's own checks, which an old nvcc fails with pages of errors about the host compiler.
function(sievelet_check_nvcc)
  execute_process(COMMAND ${ARGN} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.5)
    message(FATAL_ERROR "nvcc is ${CMAKE_MATCH_1}; expected 12.5 or later. "
                        "For the CPU back end alone:\n"
                        "  cmake -DSIEVELET_CUDA=OFF\n"
                        "  pip install --config-settings=cmake.define.SIEVELET_CUDA=OFF")
  endif()
endfunction()

set(SIEVELET_HAS_CUDA OFF)
if(SIEVELET_CUDA)
  find_program(SIEVELET_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
    separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  elseif(NOT CMAKE_CUDA_COMPILER AND SIEVELET_NVCC)
    set(CMAKE_CUDA_COMPILER "${SIEVELET_NVCC}")
  endif()
  if(CMAKE_CUDA_COMPILER OR nvcc)
    sievelet_check_nvcc(${CMAKE_CUDA_COMPILER} ${nvcc})
    # Only for CMake's own checks: each kernel names its architectures.
    set(CMAKE_CUDA_ARCHITECTURES 80)
    enable_language(CUDA)
    if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which does not know that nvcc has C++20
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
      list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
    endif()
    set(CMAKE_CUDA_STANDARD 20)
    find_package(CUDAToolkit REQUIRED)
    set(SIEVELET_HAS_CUDA ON)
  endif()
endif()
if(NOT SIEVELET_HAS_CUDA)
  message(STATUS "Building without CUDA: sievelet will have the CPU back end alone")
endif()
