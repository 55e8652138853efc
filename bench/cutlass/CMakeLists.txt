# The opt-in peer: CUTLASS's int8 product for Hopper, from the headers of `pip install nvidia-cutlass`.
#   cmake -S bench/cutlass -B build/cutlass -DCUTLASS_ROOT=.../cutlass_library/source
cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_BUILD_TYPE Release)
project(cutlass_peer LANGUAGES CUDA)

find_path(CUTLASS_INCLUDE cutlass/cutlass.h HINTS "${CUTLASS_ROOT}/include" REQUIRED)
add_library(cutlass_peer SHARED product.cu)
target_include_directories(cutlass_peer SYSTEM PRIVATE "${CUTLASS_INCLUDE}")
target_compile_options(cutlass_peer PRIVATE -std=c++17 --expt-relaxed-constexpr
                       -gencode=arch=compute_90a,code=sm_90a)
