// One call of `linear` or `spmm`, checked and planned. The bindings use it to size the result and
// the workspace without planning twice.
#pragma once

#include "device/partition.hpp"
#include "ops/product_checks.hpp"
#include "ops/staging.hpp"
#include "sievelet/linear.hpp"

namespace sievelet {

class ProgramBuilder;

class ProductCall {
 public:
  /// The arguments must outlive the call.
  ProductCall(const Operand& x, const Weight& w, const ProductOptions& options, bool feature_major,
              PlannedStream stream = {});

  [[nodiscard]] const Shape& result_shape() const { return result_shape_; }
  /// What the result is unless the caller asks for something else.
  [[nodiscard]] DType default_dtype() const { return arguments().default_dtype(); }

  /// For this very call; and for any like it with fewer tokens.
  [[nodiscard]] size_t workspace_bytes() const { return regions_.workspace_bytes(); }
  [[nodiscard]] size_t most_workspace_bytes() const;

  void run(const Context& context, const View& y) const;
  [[nodiscard]] std::string explain() const;
  /// Every plan that can run the call; none if there is nothing to multiply.
  [[nodiscard]] std::vector<Plan> candidates() const;
  /// What the planner was told.
  [[nodiscard]] ProductSize planned_size() const { return planned_; }

 private:
  void check_arguments() const;
  void settle_shapes();
  void settle_needs();
  void plan();

  [[nodiscard]] ProductArguments arguments() const {
    return {x_, weight_, options_.bias, options_.epilogue};
  }
  [[nodiscard]] const View& x_values() const { return *x_.values.array; }
  [[nodiscard]] const Layout& layout() const { return weight_.layout; }
  [[nodiscard]] bool is_integer() const { return layout().type.accumulator() == DType::int32; }
  [[nodiscard]] bool has_scales() const { return layout().type.has_scales(); }
  [[nodiscard]] ProductSize size() const;

  /// A view of x or its parameters as `[..., T, K]`.
  [[nodiscard]] View by_token(const View& view) const;
  /// A `[..., T, N]` view with its axes as they are in the result.
  [[nodiscard]] View as_returned(const View& view) const;
  /// Room for the sums of one split, with its axes as the product kernel sees them.
  [[nodiscard]] View sums_in(std::byte* workspace) const;

  void set_heads(ProgramBuilder& builder, bool features_are_columns, bool exact,
                 std::byte* workspace) const;

  const Operand& x_;
  const Weight::Packed& weight_;
  const ProductOptions& options_;
  const DeviceFacts& device_;  ///< as much of it as the stream has
  const bool feature_major_in_;
  bool feature_major_out_ = false;
  bool features_are_columns_ = true;  ///< for the product kernel

  View tokens_;  ///< x as `[..., T, K]`
  int64_t token_count_ = 0;
  Shape result_shape_;
  bool enlarged_ = false;
  bool finishes_apart_ = false;

  StagingNeeds needs_;
  bool token_major_ = false;  ///< x, for the planner
  ProductSize planned_;
  Plan plan_;
  Regions regions_;
  std::optional<Staging> staging_;  ///< empty where there is nothing to multiply
  size_t sums_ = 0;
};

}  // namespace sievelet
