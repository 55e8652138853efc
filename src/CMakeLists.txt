file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS
     core/*.cpp formats/*.cpp matrix/*.cpp weights/*.cpp plan/*.cpp cpu/*.cpp
     ops/*.cpp graph/*.cpp store/*.cpp)
add_library(sievelet SHARED ${host_sources} device/array.cpp device/device.cpp device/reported.cpp)
add_library(sievelet::sievelet ALIAS sievelet)

target_compile_features(sievelet PUBLIC cxx_std_20)
target_include_directories(sievelet
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE .)
target_link_libraries(sievelet PRIVATE hwy::hwy nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
set_source_files_properties(core/names.cpp PROPERTIES
  COMPILE_DEFINITIONS SIEVELET_VERSION="${PROJECT_VERSION}")

# Results are exact only if no multiply and add are contracted. Nothing reads the floating-point
# flags, and saying so lets loops with selections vectorise.
target_compile_options(sievelet PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-semantic-interposition>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;--expt-relaxed-constexpr;-Xcompiler=-Wall>")
# AVX2, AVX-512, NEON, and one fallback. Dot products of bytes are detected apart from these.
target_compile_definitions(sievelet PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)>")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(sievelet PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-mprefer-vector-width=512>")
endif()
# The static CUDA runtime stays private, so that it cannot clash with a framework's.
target_link_options(sievelet PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:-Bsymbolic-functions")

if(SIEVELET_HAS_CUDA)
  set(hopper_kernels cuda/gemm/kernels/conv_sm90.cu cuda/gemm/kernels/conv_sm90_interpreted.cu
                     cuda/gemm/kernels/conv_sm90_direct.cu
                     cuda/gemm/kernels/dense_persistent.cu cuda/gemm/kernels/dense_cluster.cu
                     cuda/sparse/bands_sm90.cu cuda/gemm/kernels/gather_sm90.cu cuda/nms/small_engine.cu
                     cuda/gemm/kernels/gather_int8.cu
                     cuda/gemm/kernels/two_four_persistent.cu cuda/gemm/kernels/two_four_cluster.cu)
  set(sm80_kernels cuda/gemm/kernels/conv_sm80.cu
                   cuda/gemm/kernels/dense_sm80.cu cuda/gemm/kernels/two_four_sm80.cu
                   cuda/sparse/bands_sm80.cu)
  set(common_kernels cuda/images/pooling.cu cuda/images/prepare.cu
                     cuda/sparse/bands_direct.cu cuda/sparse/bands_small.cu cuda/sparse/csr.cu
                     cuda/sparse/csr_balanced.cu cuda/nms/engine.cu cuda/rowwise/token_columns.cu
                     cuda/rowwise/elementwise.cu cuda/rowwise/grids.cu cuda/rowwise/tokens.cu
                     cuda/rowwise/softmax.cu cuda/rowwise/transpose.cu cuda/nms/roi_align.cu
                     cuda/rowwise/realign.cu
                     cuda/rowwise/general_rows.cu cuda/rowwise/resident_rows.cu)
  set(for_hopper "-gencode=arch=compute_90a,code=sm_90a")
  set(for_sm80 "-gencode=arch=compute_80,code=[sm_80,compute_80]")
  # On Hopper the sm_80 kernels are compiled from the PTX that later GPUs get, but ahead of time.
  set(for_sm80_on_hopper "-gencode=arch=compute_80,code=sm_90")
  set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${for_hopper}")
  set_source_files_properties(${sm80_kernels} PROPERTIES
                              COMPILE_OPTIONS "${for_sm80};${for_sm80_on_hopper}")
  set_source_files_properties(${common_kernels} PROPERTIES
                              COMPILE_OPTIONS "${for_sm80};${for_hopper}")
  set_source_files_properties(plan/kernels.cpp PROPERTIES COMPILE_DEFINITIONS SIEVELET_HAS_CUDA)
  set(cuda_host_sources cuda/backend.cpp cuda/common/launch.cpp cuda/common/tile_map.cpp
                        cuda/images/backend.cpp device/gpu_cuda.cpp)
  target_sources(sievelet PRIVATE ${hopper_kernels} ${sm80_kernels} ${common_kernels}
                 ${cuda_host_sources})
  target_sources(sievelet PRIVATE device/partition_cuda.cu)
  set_source_files_properties(device/partition_cuda.cu PROPERTIES COMPILE_OPTIONS "${for_hopper}")
  target_compile_options(sievelet PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
  set_target_properties(sievelet PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
  # No other source sees CUDA's headers, so a compiler cache serves builds with and without it.
  target_link_libraries(sievelet PRIVATE $<TARGET_FILE:CUDA::cudart_static> ${CMAKE_DL_LIBS} pthread rt)
  target_include_directories(sievelet SYSTEM PRIVATE
                             "$<$<COMPILE_LANGUAGE:CUDA>:${CUDAToolkit_INCLUDE_DIRS}>")
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
  set_source_files_properties(${cuda_host_sources} PROPERTIES COMPILE_OPTIONS "${cuda_headers}")
else()
  target_sources(sievelet PRIVATE cuda/absent.cpp device/gpu_absent.cpp)
endif()

install(TARGETS sievelet EXPORT sievelet)

# For the command line, the bindings and the tests, which also reach behind the public headers.
add_library(sievelet_internals INTERFACE)
target_include_directories(sievelet_internals INTERFACE .)
target_link_libraries(sievelet_internals INTERFACE sievelet)
