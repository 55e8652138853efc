#include "cuda/common/tile_map.hpp"

#include <array>

#include "device/cuda_status.hpp"

namespace sievelet::cuda {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

/// Looked up at run time, so that the library loads where there is no driver.
Encoder find_encoder() {
  void* function = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "find the tensor map encoder");
  return reinterpret_cast<Encoder>(function);
}

}  // namespace

CUtensorMap tile_map(const Activations& x, int box_rows, int box_row_bytes) {
  static const Encoder encode = find_encoder();
  const std::array<cuuint64_t, 3> extents = {cuuint64_t(x.columns), cuuint64_t(x.rows),
                                             cuuint64_t(x.batch)};
  const std::array<cuuint64_t, 2> strides = {cuuint64_t(x.row_bytes), cuuint64_t(x.matrix_bytes)};
  const std::array<cuuint32_t, 3> box = {cuuint32_t(box_row_bytes / size_of(x.dtype)),
                                         cuuint32_t(box_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  const CUtensorMapSwizzle swizzle = box_row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                           : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map,
                  is_byte(x.dtype) ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                  3, const_cast<uint8_t*>(x.data), extents.data(), strides.data(), box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a new thread has none until it selects a device
    int device = 0;
    gpu::check(cudaGetDevice(&device), "read the current device");
    gpu::check(cudaSetDevice(device), "select the device");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::device,
                join("CUDA could not describe an array to the copy engine (error ",
                     static_cast<int>(status), ")"));
  }
  return map;
}

}  // namespace sievelet::cuda
