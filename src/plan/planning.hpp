// Choosing a kernel and its tiling for one product, from its size and the device's facts.
#pragma once

#include <string>
#include <vector>

#include "device/facts.hpp"
#include "plan/product.hpp"

namespace sievelet {

/// The most ways that K is split.
inline constexpr int max_splits = 8;

/// Strips from this height up fill a CPU's vectors, and so can take x token-major.
inline constexpr int least_token_major_strip = 16;

struct ProductSize {
  int32_t batch = 1;
  int32_t tokens = 0;
  /// Where the gate's rows start, if the kernel is to finish both projections itself.
  int32_t fused_gate = 0;
  /// A sparse product's x. On a GPU, plans that cannot read it so are charged for a pass.
  bool token_major = false;
  bool features_are_columns = true;  ///< in the result that the kernel writes
  /// Instructions for each result, beyond its scales and bias.
  float epilogue_ops = 0;
  /// Bytes moved for each result, with those of full-size operands such as a residual.
  int result_bytes = 2;
  /// The rows of a sparse product's feature-major x start at multiples of this many bytes, at most
  /// a cache line's. It is 0 where a pass prepares x, whatever the plan.
  int x_alignment = 128;
};

/// Every plan that can run the product.
std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size);

/// The candidate that is predicted to be fastest.
Plan plan_product(const DeviceFacts& device, const Layout& layout, const ProductSize& size);

/// Makes `plan_product` take a given candidate on this thread, so that tests reach every kernel
/// and benchmarks can check the predictions. The number wraps around; -1 restores the choice.
void force_candidate(int index);

/// The most sums that any plan which splits K leaves in the workspace.
int64_t most_split_sums(const DeviceFacts& device);

/// The time predicted for a dense product of this size and type.
double dense_microseconds(const DeviceFacts& device, const Layout& layout, const ProductSize& size);

std::string describe(const Plan& plan);

}  // namespace sievelet
