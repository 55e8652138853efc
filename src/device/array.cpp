#include "sievelet/array.hpp"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "core/views.hpp"
#include "core/workspace.hpp"
#include "device/gpu.hpp"

namespace sievelet {
namespace {

/// Touching a weight's memory for the first time costs more than packing it, unless the pages are
/// large. It is only advice, which a system may refuse.
void ask_for_huge_pages(void* memory, size_t bytes) {
  constexpr size_t huge_page = 2 << 20;
  if (std::align(huge_page, huge_page, memory, bytes) != nullptr) {
    madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
}

std::shared_ptr<void> allocate(Device device, size_t bytes) {
  if (device.is_cuda()) {
    facts_of(device);
    return {gpu::allocate(device, bytes), gpu::release};
  }
  static constexpr std::align_val_t alignment{Regions::alignment};
  void* memory = operator new(bytes, alignment, std::nothrow);
  if (memory == nullptr) {
    throw Error(Error::Kind::memory, join("could not allocate ", bytes, " bytes on the CPU"));
  }
  ask_for_huge_pages(memory, bytes);
  return {memory, [](void* owned) { operator delete(owned, alignment); }};
}

/// Copies a host view's elements, in row-major order.
void gather(const View& source, std::byte* to) {
  const View rows = broadcast_to(source, *broadcast(source.shape, {1}));
  const int64_t columns = rows.shape[-1];
  const int64_t size = size_of(rows.dtype);
  for (int64_t first = 0, end = rows.shape.elements(); first < end; first += columns) {
    const auto* from = static_cast<const std::byte*>(rows.data) + offset_of(rows, first) * size;
    const int64_t run = rows.strides[-1] == 1 ? columns : 1;
    for (int64_t column = 0; column < columns; column += run) {
      std::memcpy(to + (first + column) * size, from + column * rows.strides[-1] * size,
                  run * size);
    }
  }
}

}  // namespace

Array::Array(DType dtype, const Shape& shape, Device device)
    : View(nullptr, dtype, shape, device),
      memory_(allocate(device, shape.elements() * size_of(dtype))) {
  data = memory_.get();
}

std::span<std::byte> Array::bytes() const {
  return {static_cast<std::byte*>(data),
          data == nullptr ? 0 : static_cast<size_t>(shape.elements()) * size_of(dtype)};
}

Array Array::copy_of(const View& source, Device device) {
  if (source.shape.elements() == 0) return {source.dtype, source.shape, device};
  if (device.is_cuda()) {
    const Array staged = copy_of(source);
    Array copy(source.dtype, source.shape, device);
    gpu::copy(device, copy.data, staged.data, staged.bytes().size());
    return copy;
  }
  if (source.device.is_cuda()) {
    const Reach reach = reach_of(source);
    const Array reached(DType::uint8, {reach.end - reach.begin});
    gpu::copy(source.device, reached.data, static_cast<std::byte*>(source.data) + reach.begin,
              reached.bytes().size());
    return copy_of({reached.bytes().data() - reach.begin, source.dtype, source.shape,
                    source.strides, Device::cpu()});
  }
  Array copy(source.dtype, source.shape);
  gather(source, copy.bytes().data());
  return copy;
}

}  // namespace sievelet
