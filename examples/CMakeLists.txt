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
