# The readers of matrices, arrays and boxes need little of the library, so they do not wait for it.
set(reader_sources
    core/checks.cpp core/interruption.cpp core/names.cpp core/views.cpp device/array.cpp
    device/device.cpp device/gpu_absent.cpp formats/csv.cpp formats/file.cpp formats/mtx.cpp
    formats/npy.cpp formats/quoting.cpp formats/smtx.cpp formats/text.cpp matrix/rows.cpp
    matrix/strips.cpp)
list(TRANSFORM reader_sources PREPEND "${PROJECT_SOURCE_DIR}/src/")
add_library(fuzzed_readers STATIC ${reader_sources})
target_include_directories(fuzzed_readers PUBLIC "${PROJECT_SOURCE_DIR}/include"
                                                 "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(fuzzed_readers PUBLIC nlohmann_json::nlohmann_json)
target_compile_definitions(fuzzed_readers PRIVATE SIEVELET_VERSION="${PROJECT_VERSION}")

function(add_fuzzer name library)
  add_executable(fuzz_${name} ${name}.cpp ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE ${library})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

add_fuzzer(smtx fuzzed_readers)
add_fuzzer(mtx fuzzed_readers)
add_fuzzer(npy fuzzed_readers)
set(cli "${PROJECT_SOURCE_DIR}/cli")
add_fuzzer(boxes fuzzed_readers ${cli}/box_coco.cpp ${cli}/box_columns.cpp ${cli}/box_csv.cpp
           ${cli}/box_text.cpp)
target_include_directories(fuzz_boxes PRIVATE ${cli})
add_fuzzer(store sievelet_internals)
