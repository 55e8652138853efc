find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  sievelet_missing("Python 3.10 or later, with its headers" python3-dev)
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "sievelet needs nanobind:\n  ${Python_EXECUTABLE} -m pip install nanobind")
endif()

# nanobind drops STABLE_ABI unless a wheel for Python 3.12 or later is being built.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                    arrays.cpp costs.cpp files.cpp fitting.cpp graph.cpp layouts.cpp module.cpp nms.cpp
                    images.cpp layers.cpp products.cpp rowwise.cpp weights.cpp)
target_link_libraries(_native PRIVATE sievelet_internals)
set_target_properties(_native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python/sievelet"
  INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
if(SKBUILD)
  install(TARGETS _native DESTINATION .)
endif()

# With the package's sources beside the extension, `PYTHONPATH=build/dev/python` imports it.
set(package "${PROJECT_SOURCE_DIR}/python/sievelet")
file(GLOB modules CONFIGURE_DEPENDS RELATIVE "${package}" "${package}/[!.]*")
list(REMOVE_ITEM modules __pycache__)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/python/sievelet")
foreach(module IN LISTS modules)
  file(CREATE_LINK "${package}/${module}" "${PROJECT_BINARY_DIR}/python/sievelet/${module}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" "${PROJECT_BINARY_DIR}/python/sievelet/bin"
     SYMBOLIC)

# And with pyproject.toml's entry point beside them, `torch.compile` finds the backend.
set(metadata "${PROJECT_BINARY_DIR}/python/sievelet_build-0.dist-info")
file(STRINGS "${PROJECT_SOURCE_DIR}/pyproject.toml" entry REGEX ":backend\"$")
string(REPLACE "\"" "" entry "${entry}")
file(WRITE "${metadata}/METADATA" "Metadata-Version: 2.1\nName: sievelet-build\nVersion: 0\n")
file(WRITE "${metadata}/entry_points.txt" "[torch_dynamo_backends]\n${entry}\n")
