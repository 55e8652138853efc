// Python's arrays as views, and results in the caller's own framework.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/interruption.hpp"
#include "sievelet/array.hpp"
#include "sievelet/context.hpp"
#include "sievelet/operand.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::python {

namespace nb = nanobind;

/// One call from Python. It keeps alive what it has borrowed, and takes new memory and the stream
/// from a `Framework` of `sievelet._frameworks`.
class Call {
 public:
  explicit Call(nb::handle framework) : framework_(framework) {}

  /// Another call with this one's framework and stream, and none of its memory.
  [[nodiscard]] Call sibling() const {
    Call call(framework_);
    call.has_viewed_ = has_viewed_;
    call.exchange_ = exchange_;
    call.stream_ = stream_;
    return call;
  }

  View view(const char* name, nb::handle array, bool writes = false);
  std::optional<View> optional_view(const char* name, nb::handle array);
  /// A number or an array.
  Parameter parameter(const char* name, nb::handle value);
  /// A number, an array, or the parts of a `Quantized`.
  Operand operand(const char* name, nb::handle value);
  /// A scale or zero point with an entry for each position along `axes` of `shape`, made to
  /// broadcast against it.
  Parameter along_axes(const char* name, nb::handle value, const Shape& shape, nb::handle axes);

  struct Result {
    nb::object array;
    View view;
  };
  Result allocate(Device device, DType dtype, const Shape& shape);
  /// A copy of a host array. bfloat16 becomes float32 for a framework that lacks it.
  nb::object hand_over(const Array& array, Device device);
  /// `device` if the framework has memory there, and otherwise the CPU.
  [[nodiscard]] Device nearest(Device device) const;
  /// Has a weight on a GPU take its buffer from the framework, if that can be; `buffer` gets it.
  void provide_buffer(PackOptions& options, nb::object& buffer);

  /// The framework's current stream, whatever other frameworks the arguments come from.
  void* stream(Device device);
  Context context(Device device, std::size_t workspace_bytes);
  /// Tells a `StreamUses` of `sievelet._streams` of this call's stream, if that is new to it.
  void note_use(nb::handle streams) const;

 private:
  struct Exchange;
  struct ManagedTensor;
  using Managed = std::unique_ptr<ManagedTensor, void (*)(ManagedTensor*)>;

  std::byte* allocate_workspace(Device device, std::size_t bytes);

  nb::handle framework_;
  /// The first array that a call views decides its framework, and so only that array's table
  /// serves.
  bool has_viewed_ = false;
  const Exchange* exchange_ = nullptr;
  std::optional<void*> stream_;
  std::vector<nb::ndarray<nb::ro>> borrowed_;
  nb::object workspace_;
  Managed managed_workspace_{nullptr, nullptr};
};

/// How Python names a device here: the index of a GPU, or -1.
inline int index_of(Device device) { return device.is_cuda() ? device.index : -1; }
inline Device device_at(int index) { return index < 0 ? Device::cpu() : Device::cuda(index); }

nb::tuple tuple_of(const Shape& shape);

/// Lets other Python threads run, and Ctrl-C stop the work.
class WithoutGil {
  static bool run_signal_handlers();

  nb::gil_scoped_release release_;
  Interruption interruption_{run_signal_handlers};
};

template <class Work>
auto without_gil(const Work& work) {
  const WithoutGil released;
  return work();
}

void bind_arrays(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_files(nb::module_& module);
void bind_products(nb::module_& module);
void bind_rowwise(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_nms(nb::module_& module);
void bind_costs(nb::module_& module);
void bind_fitting(nb::module_& module);
void bind_graph(nb::module_& module);

}  // namespace sievelet::python
