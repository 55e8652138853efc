sievelet_dependency(GTest libgtest-dev google/googletest v1.14.0)
include(GoogleTest)

add_executable(sievelet_tests api_test.cpp conv_test.cpp
               cpu_targets_test.cpp graph_test.cpp packing_test.cpp plan_test.cpp
               store_test.cpp threads_test.cpp)
target_link_libraries(sievelet_tests PRIVATE sievelet_internals hwy::hwy GTest::gtest_main)
target_compile_options(sievelet_tests PRIVATE -O1)
gtest_discover_tests(sievelet_tests DISCOVERY_MODE PRE_TEST)
