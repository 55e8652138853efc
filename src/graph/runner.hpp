// One call of a graph at a time. A runner holds all that a call fills in, so that later calls
// allocate nothing, even on the host.
#pragma once

#include "graph/images.hpp"
#include "graph/schedule.hpp"
#include "ops/product_call.hpp"

namespace sievelet::graph {

class Runner {
 public:
  /// The arguments must outlive it.
  Runner(const Definition& definition, const Schedule& schedule, std::span<const Output> outputs);

  /// Checks the inputs, and settles the shape of every value.
  void bind(std::span<const View> inputs);
  /// After `bind`: the type and shape of an output.
  [[nodiscard]] const View& output(size_t index) const { return views_[outputs_[index].value]; }

  /// Checks the outputs, and plans each kernel. Returns the workspace bytes that the call needs; if
  /// the context has as many, the call is ready to launch.
  size_t prepare(std::span<const View> outputs, const Context& context);
  void launch(const Context& context);

  /// After `bind`: workspace bytes for this call, and for any like it with smaller extents.
  size_t most_workspace_bytes();
  /// After `bind`: each kernel's plan.
  std::vector<std::string> plans();

  /// What has been enough for all earlier calls, but for very large ones.
  [[nodiscard]] size_t usual_workspace_bytes() const { return usual_bytes_; }

 private:
  /// A kernel's arguments in this call.
  struct Launch {
    Operand x;
    ProductOptions options;
    std::optional<ProductCall> product;
    std::optional<ConvLaunch> conv;
    View y;
    bool copies = false;  ///< a reshape of an array with gaps
  };

  /// The addresses between which an array of the call lies.
  struct AddressRange {
    std::intptr_t begin;
    std::intptr_t end;
    size_t index;  ///< an input's value, or an output's place
  };

  [[nodiscard]] const Node& head_of(const Kernel& kernel) const;
  [[nodiscard]] std::span<View> results_of(int node);
  void check_outputs(std::span<const View> outputs, std::span<std::byte> workspace);
  void check_overlaps(std::span<const View> outputs);

  size_t lay_out(std::span<const View> outputs, std::span<std::byte> workspace, bool most);
  void reserve_buffers();
  [[nodiscard]] std::byte* reserve(size_t bytes);
  void place(ValueId value);
  void place_view(const Kernel& kernel, Launch& launch);
  [[nodiscard]] bool may_have_gaps(ValueId value) const;

  void bind_operand(Operand& operand, const Parts& parts) const;
  /// Returns the kernel's own scratch bytes.
  size_t plan(const Kernel& kernel, Launch& launch);
  size_t plan_product(const Kernel& kernel, Launch& launch);
  void launch(const Context& context, const Kernel& kernel, const Launch& launch);

  const Definition& definition_;
  const Schedule& schedule_;
  std::span<const Output> outputs_;

  std::vector<View> views_;  ///< of each value
  std::vector<Launch> launches_;
  std::vector<size_t> buffer_bytes_;
  std::vector<std::byte*> buffers_;
  std::vector<AddressRange> input_ranges_;
  std::vector<AddressRange> output_ranges_;

  std::span<const View> destinations_;  ///< empty in a query
  std::span<std::byte> workspace_;      ///< from its first aligned byte
  PlannedStream stream_;
  Regions regions_;
  bool covers_smaller_ = false;
  size_t usual_bytes_ = 0;
};

/// Sets the shapes of a node's results from those of its inputs. `views` has each value's.
void settle_shapes(const Definition& definition, int node, std::span<View> views);

}  // namespace sievelet::graph
