# PyTorch's own CMake package would set up CUDA and change our flags, and only headers and a few
# libraries are needed. They are found in CMAKE_PREFIX_PATH, or in Python's `torch`.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(TORCH_HEADERS torch/csrc/stable/library.h HINTS "${torch_package}/include")
find_library(TORCH_CPU torch_cpu HINTS "${torch_package}/lib")
if(NOT TORCH_HEADERS OR NOT TORCH_CPU)
  message(FATAL_ERROR "SIEVELET_TORCH needs PyTorch 2.11 or later. Install it for "
                      "${Python_EXECUTABLE}, or put libtorch's folder in CMAKE_PREFIX_PATH")
endif()
cmake_path(GET TORCH_CPU PARENT_PATH torch_libraries)
find_library(TORCH_C10 c10 PATHS "${torch_libraries}" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_ALL torch PATHS "${torch_libraries}" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CUDA torch_cuda PATHS "${torch_libraries}" NO_DEFAULT_PATH)

add_library(sievelet_torch SHARED boxes.cpp images.cpp library.cpp operators.cpp products.cpp
                                  quantizing.cpp tensors.cpp)
add_library(sievelet::torch ALIAS sievelet_torch)
set_target_properties(sievelet_torch PROPERTIES EXPORT_NAME torch CXX_VISIBILITY_PRESET hidden
                                                INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(sievelet_torch SYSTEM PRIVATE "${TORCH_HEADERS}")
# Only the stable ABI of PyTorch 2.11 compiles, so later releases load the library as it is.
target_compile_definitions(sievelet_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(sievelet_torch PRIVATE sievelet_internals "${TORCH_CPU}")
if(TORCH_CUDA)
  target_compile_definitions(sievelet_torch PRIVATE USE_CUDA)
  target_link_libraries(sievelet_torch PRIVATE "${TORCH_CUDA}")
endif()
# A program calls nothing in it, so the linker must be told to keep it.
target_link_options(sievelet_torch INTERFACE "LINKER:--no-as-needed")
install(TARGETS sievelet_torch EXPORT sievelet)
