#include "arrays.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <array>
#include <cstring>

#include "core/errors.hpp"
#include "core/views.hpp"
#include "device/gpu.hpp"
#include "ops/along_axes.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::python {

/// DLPack's `DLManagedTensorVersioned`.
struct Call::ManagedTensor {
  uint32_t major;
  uint32_t minor;
  void* manager;
  void (*deleter)(ManagedTensor* self);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

/// Version 1 of DLPack's C exchange table, which reads a tensor without making a capsule.
struct Call::Exchange {
  uint32_t major;
  uint32_t minor;
  const void* previous;
  int (*allocate)(nb::dlpack::dltensor* like, ManagedTensor** tensor, void* error_context,
                  void (*set_error)(void* error_context, const char* kind, const char* message));
  std::array<void*, 2> unused;
  int (*read)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int device_type, int32_t index, void** stream);

  static const Exchange* of(nb::handle array) {
    // The last types seen, each held so that its address is not reused.
    static std::array<std::pair<PyObject*, const Exchange*>, 8> known{};
    static size_t next = 0;
    const nb::handle type = array.type();
    for (const auto& [seen, table] : known) {
      if (seen == type.ptr()) return table;
    }
    constexpr const char* name = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    const Exchange* table = nullptr;
    if (PyCapsule_IsValid(capsule.ptr(), name) != 0) {
      table = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), name));
      if (table->major != 1 || table->read == nullptr) table = nullptr;
    }
    Py_XDECREF(std::exchange(known.at(next++ % known.size()), {type.inc_ref().ptr(), table}).first);
    return table;
  }
};

namespace {

using Code = nb::dlpack::dtype_code;

/// In the order of `DType`.
constexpr std::array<Code, 9> codes = {Code::Bool,   Code::Int,   Code::UInt,
                                       Code::Int,    Code::Int,   Code::Float,
                                       Code::Bfloat, Code::Float, Code::Float};

nb::dlpack::dtype dlpack_type(DType dtype) {
  return {static_cast<uint8_t>(codes.at(static_cast<size_t>(dtype))),
          static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

[[noreturn]] void refuse(const char* name, nb::handle array) {
  const nb::object dtype = nb::getattr(array, "dtype", nb::none());
  const std::string type = nb::type_name(array.type()).c_str();
  if (dtype.is_none()) fail_type(name, " is a ", type, "; expected an array that speaks DLPack");
  fail_type(name, " is a ", type, " of ", nb::str(dtype).c_str(),
            "; expected a plain strided array on a CPU or CUDA device: bool, int8, uint8, int32, "
            "int64 or floats of 16 bits or more, in native byte order");
}

View view_of(const char* name, nb::handle array, const nb::dlpack::dltensor& tensor) {
  View view;
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  size_t type = 0;
  while (type < codes.size() && dlpack_type(static_cast<DType>(type)) != tensor.dtype) ++type;
  if (type == codes.size()) refuse(name, array);
  view.dtype = static_cast<DType>(type);
  const int kind = tensor.device.device_type;
  if (kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value) {
    view.device = Device::cuda(tensor.device.device_id);
  } else if (kind != nb::device::cpu::value && kind != nb::device::cuda_host::value) {
    refuse(name, array);
  }
  if (tensor.ndim > Shape::max_rank) {
    fail(name, " has ", tensor.ndim, " axes; the limit is ", Shape::max_rank);
  }
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    view.shape.push_back(tensor.shape[axis]);
    if (tensor.strides != nullptr) view.strides.push_back(tensor.strides[axis]);
  }
  if (tensor.strides == nullptr) view.strides = row_major_strides(view.shape);
  if (tensor.data == nullptr && view.shape.elements() > 0) refuse(name, array);
  return view;
}

/// PyTorch negates `z.conj().imag` lazily, and exports it without that sign. Such a view steps over
/// the real parts, so other arrays need not be asked.
void check_sign(const char* name, nb::handle array, const View& view) {
  const bool is_float = codes.at(static_cast<size_t>(view.dtype)) == Code::Float;
  if (!is_float || (view.shape.rank() > 0 && view.strides[-1] == 1)) return;
  if (nb::hasattr(array, "is_neg") && nb::cast<bool>(array.attr("is_neg")())) {
    fail(name, " is negated lazily; expected the result of its resolve_neg()");
  }
}

bool is_number(nb::handle value) {
  return PyFloat_Check(value.ptr()) != 0 || PyLong_Check(value.ptr()) != 0;
}

/// Memory for a framework that cannot give out any to write to.
auto new_buffer(int device, const std::vector<size_t>& extents, std::string_view dtype) {
  Shape shape;
  for (const size_t extent : extents) shape.push_back(static_cast<int64_t>(extent));
  auto* array = new Array(dtype_named(dtype), shape, device_at(device));
  const nb::capsule owner(array, [](void* owned) noexcept { delete static_cast<Array*>(owned); });
  return nb::ndarray<nb::array_api>(
      array->data, extents.size(), extents.data(), owner, nullptr, dlpack_type(array->dtype),
      device < 0 ? nb::device::cpu::value : nb::device::cuda::value, std::max(device, 0));
}

}  // namespace

View Call::view(const char* name, nb::handle array, bool writes) {
  nb::dlpack::dltensor tensor;
  const Exchange* exchange = Exchange::of(array);
  if (!std::exchange(has_viewed_, true)) exchange_ = exchange;
  if (exchange != nullptr) {
    if (exchange->read(array.ptr(), &tensor) != 0) {
      PyErr_Clear();
      refuse(name, array);
    }
    const View view = view_of(name, array, tensor);
    check_sign(name, array, view);
    return view;
  }
  const nb::object exportable = framework_.attr("exportable")(array);
  nb::ndarray<nb::ro>& held = borrowed_.emplace_back();
  if (array.is_none() || !nb::try_cast(exportable, held, false)) refuse(name, array);
  if (nb::ndarray<> writable; writes && !nb::try_cast(exportable, writable, false)) {
    fail(name, " is read-only; expected an array that can be written to");
  }
  tensor.data = const_cast<void*>(held.data());
  tensor.device = {held.device_type(), held.device_id()};
  tensor.ndim = static_cast<int32_t>(held.ndim());
  tensor.dtype = held.dtype();
  tensor.shape = const_cast<int64_t*>(held.shape_ptr());
  tensor.strides = const_cast<int64_t*>(held.stride_ptr());
  return view_of(name, array, tensor);
}

std::optional<View> Call::optional_view(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(view(name, array));
}

Parameter Call::parameter(const char* name, nb::handle value) {
  return is_number(value) ? Parameter(nb::cast<double>(value)) : Parameter(view(name, value));
}

Parameter Call::along_axes(const char* name, nb::handle value, const Shape& shape,
                           nb::handle axes) {
  const Parameter given = parameter(name, value);
  if (!given.array) return given;
  Shape numbers;
  for (const nb::handle axis : nb::borrow<nb::tuple>(axes)) numbers.push_back(nb::cast<int>(axis));
  return sievelet::along_axes(name, given, shape, {numbers.begin(), numbers.end()});
}

Operand Call::operand(const char* name, nb::handle value) {
  Operand operand;
  if (PyTuple_CheckExact(value.ptr()) == 0) {
    operand.values = parameter(name, value);
    return operand;
  }
  const auto parts = nb::borrow<nb::tuple>(value);
  const View values = view(name, parts[0]);
  return Quantized{values, along_axes("scale", parts[1], values.shape, parts[3]),
                   along_axes("zero_point", parts[2], values.shape, parts[3]),
                   parts.size() > 4 ? nb::cast<int>(parts[4]) : 0};
}

nb::tuple tuple_of(const Shape& shape) {
  auto extents = nb::steal<nb::tuple>(PyTuple_New(shape.rank()));
  for (int axis = 0; axis < shape.rank(); ++axis) {
    PyTuple_SetItem(extents.ptr(), axis, PyLong_FromLongLong(shape[axis]));
  }
  return extents;
}

Call::Result Call::allocate(Device device, DType dtype, const Shape& shape) {
  nb::object array = framework_.attr("empty")(index_of(device), tuple_of(shape), name_of(dtype));
  const View written = view("the result", array);
  return {std::move(array), written};
}

nb::object Call::hand_over(const Array& array, Device device) {
  if (array.dtype == DType::bfloat16 && !nb::cast<bool>(framework_.attr("has_bfloat16"))) {
    const Array wide(DType::float32, array.shape);
    convert({}, array, wide);
    return hand_over(wide, device);
  }
  const auto [copy, written] = allocate(device, array.dtype, array.shape);
  if (array.bytes().empty()) return copy;
  if (device.is_cuda()) {
    gpu::copy(device, written.data, array.data, array.bytes().size());
  } else {
    std::memcpy(written.data, array.data, array.bytes().size());
  }
  return copy;
}

Device Call::nearest(Device device) const {
  return nb::cast<bool>(framework_.attr("has_gpu_memory")) ? device : Device::cpu();
}

void Call::provide_buffer(PackOptions& options, nb::object& buffer) {
  const Device device = nearest(options.device.value_or(Device::cpu()));
  if (!device.is_cuda()) return;
  options.allocate = [this, device, &buffer](size_t bytes) {
    const nb::gil_scoped_acquire acquire;
    const auto [array, view] = allocate(device, DType::uint8, {int64_t(bytes)});
    buffer = array;
    return view.data;
  };
}

void* Call::stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  if (stream_) return *stream_;
  void* current = nullptr;
  if (exchange_ == nullptr) {
    current = PyLong_AsVoidPtr(framework_.attr("stream")(device.index).ptr());
  } else if (exchange_->current_stream(nb::device::cuda::value, device.index, &current) != 0) {
    throw nb::python_error();
  }
  return stream_.emplace(current);
}

std::byte* Call::allocate_workspace(Device device, size_t bytes) {
  auto extent = static_cast<int64_t>(bytes);
  if (exchange_ != nullptr && exchange_->allocate != nullptr) {
    // This way makes no Python object. If it fails, the other way raises the framework's own error.
    const int kind = device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value;
    nb::dlpack::dltensor like{.device = {kind, device.is_cuda() ? device.index : 0},
                              .ndim = 1,
                              .dtype = dlpack_type(DType::uint8),
                              .shape = &extent};
    ManagedTensor* made = nullptr;
    if (exchange_->allocate(&like, &made, nullptr, [](void*, const char*, const char*) {}) == 0) {
      managed_workspace_ = {made, made->deleter};
      auto* data = static_cast<std::byte*>(made->tensor.data);
      if (data != nullptr) return data + made->tensor.byte_offset;
    }
    PyErr_Clear();
  }
  const auto [array, view] = allocate(device, DType::uint8, {extent});
  workspace_ = array;
  return static_cast<std::byte*>(view.data);
}

Context Call::context(Device device, size_t workspace_bytes) {
  Context context{.device = device, .stream = stream(device)};
  if (workspace_bytes > 0) {
    context.workspace = {allocate_workspace(device, workspace_bytes), workspace_bytes};
  }
  return context;
}

void Call::note_use(nb::handle streams) const {
  const nb::object stream = nb::steal(PyLong_FromVoidPtr(stream_.value_or(nullptr)));
  if (!nb::borrow<nb::dict>(streams).contains(stream)) streams.attr("add_current")(framework_);
}

bool WithoutGil::run_signal_handlers() {
  if (gettid() != getpid()) return false;  // Python runs them on the main thread alone
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

void bind_arrays(nb::module_& module) {
  module.def("new_buffer", new_buffer);
  module.def("synchronize", [](int device) { synchronize({.device = device_at(device)}); });
  module.def("drain", [](int device, uintptr_t stream) {
    const nb::gil_scoped_release release;
    gpu::drain({device_at(device), reinterpret_cast<void*>(stream)});  // NOLINT(*-int-to-ptr)
  });
  module.def("capture_id", [](int device, uintptr_t stream) {
    // NOLINTNEXTLINE(*-int-to-ptr)
    return gpu::capture_id({device_at(device), reinterpret_cast<void*>(stream)});
  });
  module.def(
      "inspect",
      [](nb::handle framework, const char* name, nb::handle array) {
        const View view = Call(framework).view(name, array);
        return nb::make_tuple(index_of(view.device), tuple_of(view.shape), name_of(view.dtype));
      },
      nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace sievelet::python
