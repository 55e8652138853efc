# This also builds on its own, against an installed sievelet.
cmake_minimum_required(VERSION 3.22)
project(sievelet_examples LANGUAGES CXX)
if(NOT TARGET sievelet::sievelet)
  find_package(sievelet REQUIRED)
endif()

add_executable(box_head box_head.cpp)
target_link_libraries(box_head PRIVATE sievelet::sievelet)

add_executable(run_graph run_graph.cpp)
target_link_libraries(run_graph PRIVATE sievelet::sievelet)

# Where sievelet was built with SIEVELET_TORCH, whose search for PyTorch has set these variables.
if(TARGET sievelet::torch AND TORCH_HEADERS)
  add_executable(run_package run_package.cpp)
  target_include_directories(run_package SYSTEM PRIVATE "${TORCH_HEADERS}")
  target_link_libraries(run_package PRIVATE sievelet::torch "${TORCH_ALL}" "${TORCH_CPU}" "${TORCH_C10}")
  target_compile_options(run_package PRIVATE -O0)  # PyTorch's headers are most of it
endif()
