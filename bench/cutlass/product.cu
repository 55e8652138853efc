// y = x * transpose(w) / 4096, from int8 to float16, with each of the tiles that suit an H100 best.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace {

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cute::Int;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <int M, int N, int K, int Pair, class Schedule, class StoreSchedule>
int multiply_with(int m, int n, int k, const int8_t* x, const int8_t* w, cutlass::half_t* y,
                  cudaStream_t stream) {
  using Tile = cute::Shape<Int<M>, Int<N>, Int<K>>;
  using Cluster = cute::Shape<Int<Pair>, Int<1>, Int<1>>;
  using Store = typename epilogue::collective::CollectiveBuilder<
      Sm90, OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, int32_t, float,
      void, RowMajor, 8, cutlass::half_t, RowMajor, 8, StoreSchedule>::CollectiveOp;
  using Loop = typename gemm::collective::CollectiveBuilder<
      Sm90, OpClassTensorOp, int8_t, RowMajor, 16, int8_t, ColumnMajor, 16, int32_t, Tile, Cluster,
      gemm::collective::StageCountAutoCarveout<int(sizeof(typename Store::SharedStorage))>,
      Schedule>::CollectiveOp;
  using Product = gemm::device::GemmUniversalAdapter<
      gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Store>>;

  const auto rows_of = [](int64_t length) {
    return cute::make_stride(length, Int<1>(), int64_t{0});
  };
  typename Product::Arguments arguments{gemm::GemmUniversalMode::kGemm,
                                        {m, n, k, 1},
                                        {x, rows_of(k), w, rows_of(k)},
                                        {{}, nullptr, rows_of(n), y, rows_of(n)}};
  arguments.epilogue.thread.alpha = 1.0F / 4096;
  arguments.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count();
  arguments.scheduler.max_swizzle_size = n >= 8192 && m >= 8192 ? 8 : 1;
  return Product().run(arguments, nullptr, stream) == cutlass::Status::kSuccess ? 0 : 1;
}

using PingPong = gemm::KernelTmaWarpSpecializedPingpong;
using Cooperative = gemm::KernelTmaWarpSpecializedCooperative;

constexpr std::array products = {
    multiply_with<64, 64, 256, 1, PingPong, epilogue::TmaWarpSpecialized>,
    multiply_with<64, 128, 128, 1, PingPong, epilogue::TmaWarpSpecialized>,
    multiply_with<128, 128, 128, 1, PingPong, epilogue::TmaWarpSpecialized>,
    multiply_with<128, 256, 128, 2, Cooperative, epilogue::TmaWarpSpecializedCooperative>,
};

}  // namespace

extern "C" int tiles() { return products.size(); }

extern "C" int multiply(int tile, int m, int n, int k, const int8_t* x, const int8_t* w,
                        cutlass::half_t* y, cudaStream_t stream) {
  return products[tile](m, n, k, x, w, y, stream);
}
