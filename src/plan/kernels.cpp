#include "plan/kernels.hpp"

#include <array>

#include "plan/planner.hpp"

// A build without CUDA can still plan for a GPU.
#ifdef SIEVELET_HAS_CUDA
#define ON_GPU(launcher) cuda::launcher
#else
#define ON_GPU(launcher) nullptr
#endif

namespace sievelet {
namespace {

using enum Kernel::Devices;

template <class Format>
bool is(const Layout& layout) {
  return layout.is<Format>();
}

/// Only int8 keeps strips of this height in bands.
bool has_tall_bands(const Layout& layout) {
  return layout.is<BandsLayout>() && layout.type.vector >= gather::features;
}

// Kernels that usually win come first, since they let the planner skip the tilings of the others.
// clang-format off
constexpr auto table = std::to_array<Kernel>({
  {"cpu_dense",        host, is<PanelsLayout>, planning::cpu_dense,        cpu::dense},
  {"cpu_sparse",       host, is<StripsLayout>, planning::cpu_sparse,       cpu::sparse},
  {"cpu_sparse_by_token", host, is<StripsLayout>, planning::cpu_sparse_by_token,
   cpu::sparse_by_token},
  {"dense_cluster",    sm90, is<BlocksLayout>, planning::dense_cluster,    ON_GPU(dense_cluster), true},
  {"dense_persistent", sm90, is<BlocksLayout>, planning::dense_persistent, ON_GPU(dense_persistent)},
  {"dense_sm80",       sm80, is<BlocksLayout>, planning::dense_sm80,       ON_GPU(dense_sm80)},
  {"two_four_cluster", sm90, is<TwoFourLayout>, planning::dense_cluster,   ON_GPU(two_four_cluster)},
  {"two_four_persistent", sm90, is<TwoFourLayout>, planning::dense_persistent,
   ON_GPU(two_four_persistent)},
  {"two_four_sm80",    sm80, is<TwoFourLayout>, planning::dense_sm80,      ON_GPU(two_four_sm80)},
  {"bands_sm90",       sm90, is<BandsLayout>,  planning::bands_sm90,       ON_GPU(bands_sm90)},
  {"bands_sm80",       sm80, is<BandsLayout>,  planning::bands_sm80,       ON_GPU(bands_sm80)},
  {"bands_direct",     gpus, is<BandsLayout>,  planning::bands_direct,     ON_GPU(bands_direct)},
  {"bands_small",      gpus, is<BandsLayout>,  planning::bands_small,      ON_GPU(bands_small)},
  {"gather",           sm90, is<GatherLayout>, planning::gather_sm90,      ON_GPU(gather_sm90)},
  {"gather_int8",      sm90, has_tall_bands,   planning::gather_int8,      ON_GPU(gather_int8)},
  {"csr",              gpus, is<StripsLayout>, planning::csr,              ON_GPU(csr)},
  {"csr_balanced",     gpus, is<StripsLayout>, planning::csr_balanced,     ON_GPU(csr_balanced)},
});
// clang-format on

}  // namespace

bool Kernel::runs_on(const DeviceFacts& device) const {
  switch (device.architecture) {
    case Architecture::cpu: return devices == host;
    case Architecture::sm80: return devices == sm80 || devices == gpus;
    case Architecture::sm90: return devices == sm90 || devices == gpus;
  }
  return false;
}

std::span<const Kernel> kernels() { return table; }

}  // namespace sievelet
