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
  include(cuda/Kernels.cmake)
  set_source_files_properties(plan/kernels.cpp PROPERTIES COMPILE_DEFINITIONS SIEVELET_HAS_CUDA)
  set(cuda_host_sources cuda/backend.cpp cuda/common/launch.cpp cuda/common/tile_map.cpp
                        cuda/images/backend.cpp device/gpu_cuda.cpp)
  target_sources(sievelet PRIVATE ${cuda_host_sources})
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
if(SIEVELET_PORTABLE)
  # It keeps its usual name, as PyTorch's copy does, so that a process loads only one of the two.
  # Two OpenMP runtimes would each start a pool of threads, and these would fight for the cores.
  file(REAL_PATH "${OpenMP_gomp_LIBRARY}" gomp)
  install(FILES "${gomp}" TYPE LIB RENAME libgomp.so.1)
endif()

# For the command line, the bindings and the tests, which also reach behind the public headers.
add_library(sievelet_internals INTERFACE)
target_include_directories(sievelet_internals INTERFACE .)
target_link_libraries(sievelet_internals INTERFACE sievelet)
