// The input of a converted layer, quantized where Python need not see it. An eager model waits for
// the host, and each Python array costs about as much as a launch.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "core/checks.hpp"
#include "core/views.hpp"
#include "ops/product_call.hpp"
#include "ops/rowwise.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::python {
namespace {

class QuantizedRows {
 public:
  /// Without a scale, each row gets its own, as in `linear`.
  QuantizedRows(nb::object framework, nb::handle x, int rotation, std::optional<double> scale,
                int zero_point)
      : framework_(std::move(framework)), owner_(framework_) {
    const View floats = owner_.view("x", x);
    if (floats.shape.rank() == 0) fail("x has shape []; expected [..., K]");
    Shape rows = floats.shape;
    rows[rows.rank() - 1] = 1;
    constexpr size_t alignment = 256;
    const size_t scales_at = (size_t(floats.shape.elements()) / alignment + 1) * alignment;
    const size_t bytes = scales_at + sizeof(float) * size_t(scale ? 0 : rows.elements());
    const Context context = owner_.context(floats.device, bytes);
    std::byte* memory = context.workspace.data();
    Quantized q{.values = View(memory, DType::int8, floats.shape, floats.device),
                .rotation = rotation};
    if (scale) {
      q.scale = *scale;
      q.zero_point = zero_point;
      without_gil([&] { quantize(context, floats, q); });
    } else {
      q.scale = View(memory + scales_at, DType::float32, rows, floats.device);
      const RowwiseCall call{.x = floats, .quantized = q, .is_dynamic = true};
      call.check(floats.device);
      without_gil([&] { call.run(context); });
    }
    rows_ = q;
  }

  /// On the stream that quantized the rows.
  nb::object multiply(const Weight& w, nb::handle bias, std::string_view dtype,
                      nb::handle streams) {
    Call call = owner_.sibling();
    const ProductOptions options{.bias = call.optional_view("bias", bias)};
    const ProductCall product(rows_, w, options, false, call.stream(w.device()));
    const Call::Result y = call.allocate(w.device(), dtype_named(dtype), product.result_shape());
    const Context context = call.context(w.device(), product.workspace_bytes());
    if (!streams.is_none()) call.note_use(streams);
    without_gil([&] { product.run(context, y.view); });
    return y.array;
  }

 private:
  nb::object framework_;
  Call owner_;  ///< whose workspace holds the values and the scales
  Operand rows_;
};

}  // namespace

void bind_layers(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<QuantizedRows>(module, "QuantizedRows")
      .def(nb::init<nb::object, nb::handle, int, std::optional<double>, int>(), any, any, any, any,
           any)
      .def("multiply", &QuantizedRows::multiply, any, any, any, any);
}

}  // namespace sievelet::python
