// What the bindings of `linear` and `conv2d` share.
#pragma once

#include "arrays.hpp"
#include "sievelet/epilogue.hpp"

namespace sievelet::python {

/// From the steps of Python's `Epilogue`.
Epilogue epilogue_of(Call& call, const nb::tuple& steps);

void bind_images(nb::module_& module);

}  // namespace sievelet::python
