sievelet_dependency(CLI11 libcli11-dev CLIUtils/CLI11 v2.4.2)

add_library(sievelet_bench_utils STATIC bench_utils/arrays.cpp bench_utils/cublas.cpp
            bench_utils/inputs.cpp bench_utils/program.cpp bench_utils/timing.cpp)
target_include_directories(sievelet_bench_utils PUBLIC .)
target_link_libraries(sievelet_bench_utils PUBLIC sievelet_internals ${CMAKE_DL_LIBS})

add_executable(sievelet_cli bench.cpp box_checks.cpp box_coco.cpp box_columns.cpp box_csv.cpp
               box_files.cpp box_text.cpp explain.cpp inspect.cpp main.cpp nms.cpp pack.cpp
               prune.cpp run.cpp spmm.cpp tensor_files.cpp)
set_target_properties(sievelet_cli PROPERTIES OUTPUT_NAME sievelet)
target_link_libraries(sievelet_cli PRIVATE sievelet_bench_utils CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(benchmark_spmm benchmark_spmm.cpp)
target_link_libraries(benchmark_spmm PRIVATE sievelet_bench_utils CLI11::CLI11)

# Parsing flags is not worth an optimiser's time.
target_compile_options(sievelet_cli PRIVATE -O1)
target_compile_options(benchmark_spmm PRIVATE -O1)
install(TARGETS sievelet_cli benchmark_spmm)
