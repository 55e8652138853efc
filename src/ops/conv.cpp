#include "sievelet/conv.hpp"

#include "core/errors.hpp"
#include "ops/conv_call.hpp"

namespace sievelet {

Shape conv2d_shape(const Shape& x, const Shape& w, const ConvGeometry& geometry) {
  if (w.rank() != 4 && w.rank() != 2) fail("w has shape ", w, "; expected [N, C, R, S]");
  const Windows windows(x, w.rank() == 4 ? HeightWidth(w[2], w[3]) : HeightWidth(1), geometry);
  if (x[1] != w[1]) {
    fail("x has shape ", x, "; expected [B, ", w[1], ", H, W] for w of shape ", w);
  }
  return windows.result_shape(x[0], w[0]);
}

void conv2d(const Context& context, const Operand& x, const Weight& w, const View& y,
            const ConvOptions& options) {
  ConvCall(x, w, options, context.stream).run(context, y);
}

std::size_t conv2d_workspace(const Operand& x, const Weight& w, const ConvOptions& options) {
  return ConvCall(x, w, options).most_workspace_bytes();
}

std::string explain_conv2d(const Operand& x, const Weight& w, const ConvOptions& options) {
  return ConvCall(x, w, options).explain();
}

}  // namespace sievelet
