#include "bench_utils/cublas.hpp"

#include <dlfcn.h>

#include <memory>

#include "bench_utils/timing.hpp"
#include "core/errors.hpp"
#include "device/gpu.hpp"

namespace sievelet::bench_utils {
namespace {

void* open_library() {
  for (const char* name : {"libcublas.so.13", "libcublas.so.12", "libcublas.so",
                           "/usr/local/cuda/lib64/libcublas.so"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  return nullptr;
}

template <class... Arguments>
void call(void* library, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  if (function == nullptr || function(arguments...) != 0) {
    throw Error(Error::Kind::device, join("cuBLAS failed in ", name));
  }
}

// From cublas_api.h and library_types.h.
constexpr int as_it_is = 0;
constexpr int transposed = 1;
constexpr int real_32 = 0;
constexpr int real_16 = 2;
constexpr int compute_32 = 68;
constexpr int default_algorithm = -1;

}  // namespace

std::optional<double> cublas_us(Device device, const View& w, const View& x, bool token_major) {
  if (!device.is_cuda()) return std::nullopt;
  static void* const library = open_library();
  if (library == nullptr) return std::nullopt;
  const gpu::Scope scope(device);
  void* handle = nullptr;
  call(library, "cublasCreate_v2", &handle);
  const std::shared_ptr<void> owner(handle,
                                    [](void* owned) { call(library, "cublasDestroy_v2", owned); });

  const auto n = static_cast<int>(w.shape[0]);
  const auto k = static_cast<int>(w.shape[1]);
  const auto t = static_cast<int>(x.shape[token_major ? 0 : 1]);
  const int sets = sets_for(device, (w.shape.elements() + x.shape.elements()) * size_of(w.dtype));
  const auto ws = copies(w, device, sets);
  const auto xs = copies(x, device, sets);
  const Array y(w.dtype, {n, t}, device);
  const int type = w.dtype == DType::float16 ? real_16 : real_32;
  const float one = 1;
  const float zero = 0;
  return time_us(device, 32 << 20, sets, [&](const Context& context, int set) {
    call(library, "cublasSetStream_v2", handle, context.stream);
    call(library, "cublasSetWorkspace_v2", handle, context.workspace.data(),
         context.workspace.size());
    // cuBLAS is column-major, so it is asked for the transposed product.
    const auto multiply = [&](int how, int rows, int columns, void* a, int a_pitch, void* b) {
      call(library, "cublasGemmEx", handle, how, as_it_is, rows, columns, k, &one, a, type, a_pitch,
           b, type, k, &zero, y.data, type, rows, compute_32, default_algorithm);
    };
    if (token_major) return multiply(transposed, n, t, ws[set].data, k, xs[set].data);
    multiply(as_it_is, t, n, xs[set].data, t, ws[set].data);
  });
}

}  // namespace sievelet::bench_utils
