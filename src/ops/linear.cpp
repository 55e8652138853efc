#include "sievelet/linear.hpp"

#include "ops/product_call.hpp"

namespace sievelet {

void linear(const Context& context, const Operand& x, const Weight& w, const View& y,
            const ProductOptions& options) {
  ProductCall(x, w, options, false, context.stream).run(context, y);
}

void spmm(const Context& context, const Weight& w, const Operand& x, const View& y,
          const ProductOptions& options) {
  ProductCall(x, w, options, true, context.stream).run(context, y);
}

std::size_t linear_workspace(const Operand& x, const Weight& w, const ProductOptions& options) {
  return ProductCall(x, w, options, false).most_workspace_bytes();
}

std::size_t spmm_workspace(const Weight& w, const Operand& x, const ProductOptions& options) {
  return ProductCall(x, w, options, true).most_workspace_bytes();
}

std::string explain_linear(const Operand& x, const Weight& w, const ProductOptions& options) {
  return ProductCall(x, w, options, false).explain();
}

std::string explain_spmm(const Weight& w, const Operand& x, const ProductOptions& options) {
  return ProductCall(x, w, options, true).explain();
}

}  // namespace sievelet
