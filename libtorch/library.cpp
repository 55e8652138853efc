// Registers the operators of `torch.ops.sievelet` for programs that have no Python. The schemas are
// those of python/sievelet/torch, which describes their arguments.
#include "operators.hpp"

STABLE_TORCH_LIBRARY(sievelet, schemas) {
  using namespace sievelet::libtorch;
  static Library kernels(Library::Kind::IMPL, "sievelet", "CompositeExplicitAutograd", __FILE__,
                         __LINE__);
  for (const auto define : {define_products, define_quantizing, define_images, define_boxes}) {
    define(schemas, kernels);
  }
}
