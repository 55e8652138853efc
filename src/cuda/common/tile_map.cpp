#include "cuda/common/tile_map.hpp"

#include <array>

#include "cuda/common/im2col_map.hpp"
#include "device/cuda_status.hpp"

namespace sievelet::cuda {
namespace {

/// Looked up at run time, so that the library loads where there is no driver.
template <class Encoder>
Encoder find_encoder(const char* name) {
  void* function = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "find the tensor map encoder");
  return reinterpret_cast<Encoder>(function);
}

CUtensorMapSwizzle swizzle_for(int row_bytes) {
  return row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                           : CU_TENSOR_MAP_SWIZZLE_32B;
}

template <class Attempt>
CUtensorMap encoded(const Attempt& attempt) {
  CUtensorMap map;
  CUresult status = attempt(&map);
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a new thread has none until it selects a device
    int device = 0;
    gpu::check(cudaGetDevice(&device), "read the current device");
    gpu::check(cudaSetDevice(device), "select the device");
    status = attempt(&map);
  }
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::device, join("CUDA could not describe an array to the TMA (error ",
                                          static_cast<int>(status), ")"));
  }
  return map;
}

}  // namespace

CUtensorMap tile_map(const Activations& x, int box_rows, int box_row_bytes) {
  static const auto encode =
      find_encoder<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<cuuint64_t, 3> extents = {cuuint64_t(x.columns), cuuint64_t(x.rows),
                                             cuuint64_t(x.batch)};
  const std::array<cuuint64_t, 2> strides = {cuuint64_t(x.row_bytes), cuuint64_t(x.matrix_bytes)};
  const std::array<cuuint32_t, 3> box = {cuuint32_t(box_row_bytes / size_of(x.dtype)),
                                         cuuint32_t(box_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  return encoded([&](CUtensorMap* map) {
    return encode(map,
                  is_byte(x.dtype) ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                  3, const_cast<uint8_t*>(x.data), extents.data(), strides.data(), box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box_row_bytes),
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

CUtensorMap im2col_map(const Convolution& conv, const Slabs& slabs) {
  static const auto encode =
      find_encoder<decltype(&cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const Images& x = conv.x;
  const std::array<cuuint64_t, 4> extents = {cuuint64_t(x.channels), cuuint64_t(conv.across.input),
                                             cuuint64_t(conv.down.input), cuuint64_t(x.batch)};
  const std::array<cuuint64_t, 3> strides = {cuuint64_t(x.pixel_stride), cuuint64_t(x.row_stride),
                                             cuuint64_t(x.image_stride)};
  const std::array lower = {Slabs::lower_corner(conv.across), Slabs::lower_corner(conv.down)};
  const std::array upper = {Slabs::upper_corner(conv.across, slabs.taps),
                            Slabs::upper_corner(conv.down, 1)};
  const std::array<cuuint32_t, 4> steps = {1, cuuint32_t(slabs.walk_stride),
                                           cuuint32_t(conv.down.stride), 1};
  return encoded([&](CUtensorMap* to) {
    return encode(to, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, x.data, extents.data(), strides.data(),
                  lower.data(), upper.data(), slabs.pitch, slabs.pixels, steps.data(),
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(slabs.pitch),
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

}  // namespace sievelet::cuda
