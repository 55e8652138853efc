// The GPU back end of a build without CUDA.
#include "core/errors.hpp"
#include "device/gpu.hpp"
#include "plan/backend.hpp"
#include "plan/images.hpp"
#include "plan/roi_align.hpp"

namespace sievelet::cuda {

const Backend& backend() { fail(gpu::absence()); }
const ImageBackend& image_backend() { fail(gpu::absence()); }

void roi_align(const Context&, const RoiAlignJob&) { fail(gpu::absence()); }

}  // namespace sievelet::cuda
