// Which of the workspace's buffers each result lies in.
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/program.hpp"
#include "graph/dimensions.hpp"
#include "graph/schedule.hpp"

namespace sievelet::graph {
namespace {

/// An output is written in place if it is a kernel's result, or has all the elements of one.
void place_outputs(const Definition& definition, std::span<const ValueId> outputs,
                   std::vector<Assignment>& assignments) {
  for (int output = 0; output < std::ssize(outputs); ++output) {
    const ValueId value = assignments[outputs[output]].root;
    const bool is_made =
        !definition.producer(value).inputs.empty() && !assignments[outputs[output]].is_sliced;
    if (is_made && (assignments[value].output < 0 || value == outputs[output])) {
      assignments[value].output = output;
    }
  }
}

/// What convolutions and pools make is channels-last, and so is what steps make of that.
bool is_channels_last(const Definition& definition, ValueId value,
                      std::span<const Assignment> assignments) {
  const Node& node = definition.producer(value);
  if (definition[value].shape.size() != 4) return false;
  if (makes_images(node.op)) return true;
  if (!is_step(node.op) && node.op != Operator::quantize_dynamic) return false;
  return std::ranges::any_of(node.inputs,
                             [&](ValueId input) { return assignments[input].channels_last; });
}

/// A reshape would have to copy padded rows, and narrow ones would grow by too much.
void choose_padding(const Definition& definition, Schedule& schedule) {
  for (const Kernel& kernel : schedule.kernels) {
    Assignment& assignment = schedule.assignments[schedule.assignments[kernel.result].root];
    if (definition.producer(kernel.result).op == Operator::reshape) assignment.pads_rows = false;
    if (!kernel.weight || kernel.feature_major || assignment.channels_last ||
        kernel.weight->shape().rank() != 2)
      continue;
    assignment.pads_rows = assignment.output < 0 && kernel.weight->shape()[0] > piece;
  }
}

/// The workspace's buffers, as values take them and give them back.
class BufferPool {
 public:
  /// A buffer is as large as its largest value, so one that held the same type and shape is best.
  int take(const ValueFacts& value) {
    std::set<int>& alike = free_by_kind_[{value.dtype, describe(value.shape)}];
    const int buffer = !alike.empty() ? *alike.rbegin() : !free_.empty() ? *free_.begin() : size();
    if (buffer == size()) kinds_.push_back(&alike);
    free_.erase(buffer);
    std::exchange(kinds_[buffer], &alike)->erase(buffer);
    return buffer;
  }

  void give_back(int buffer) {
    free_.insert(buffer);
    kinds_[buffer]->insert(buffer);
  }

  [[nodiscard]] int size() const { return static_cast<int>(kinds_.size()); }

 private:
  std::set<int> free_;
  std::map<std::pair<DType, std::string>, std::set<int>> free_by_kind_;
  std::vector<std::set<int>*> kinds_;  ///< for each buffer, the set of its latest value's kind
};

}  // namespace

void assign_buffers(const Definition& definition, std::span<const ValueId> outputs,
                    Schedule& schedule) {
  std::vector<Assignment>& assignments = schedule.assignments;
  for (ValueId value = 0; value < std::ssize(definition.values()); ++value) {
    const Node& node = definition.producer(value);
    assignments.push_back(is_view(node.op) ? assignments[node.inputs[0]] : Assignment{value});
    if (!is_view(node.op) || node.op == Operator::reshape) {
      assignments.back().channels_last = is_channels_last(definition, value, assignments);
    }
    assignments.back().is_sliced |= node.op == Operator::slice;
  }
  place_outputs(definition, outputs, assignments);
  choose_padding(definition, schedule);

  const size_t end = schedule.kernels.size();
  std::vector<size_t> last_read(assignments.size());
  for (size_t time = 0; time < end; ++time) {
    for_each_read(definition, schedule.kernels[time],
                  [&](ValueId value) { last_read[assignments[value].root] = time; });
  }
  for (const ValueId output : outputs) last_read[assignments[output].root] = end;

  BufferPool pool;
  std::vector<std::vector<int>> freed_after(end + 1);
  for (size_t time = 0; time < end; ++time) {
    for (const ValueId value : schedule.kernels[time].stored) {
      const Assignment& assignment = assignments[value];
      if (assignment.output >= 0 && outputs[assignment.output] == value) continue;
      assignments[value].buffer = pool.take(definition[value]);
      freed_after[std::max(last_read[value], time)].push_back(assignment.buffer);
    }
    for (const int buffer : freed_after[time]) pool.give_back(buffer);
  }
  schedule.buffers = pool.size();
}

}  // namespace sievelet::graph
