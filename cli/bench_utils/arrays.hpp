// Plain loops over arrays of any type, on any device.
#pragma once

#include "sievelet/array.hpp"

namespace sievelet::bench_utils {

/// `array` as another float type, on `device`. A value that would overflow is refused.
Array converted(const View& array, DType dtype, Device device);

/// Whether `y` is `w * x` to within its type's rounding. Of a large product a sample is checked.
bool is_product(const View& w, const View& x, const View& y);

}  // namespace sievelet::bench_utils
