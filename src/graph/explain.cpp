// A schedule in words.

#include "core/errors.hpp"
#include "graph/dimensions.hpp"
#include "graph/schedule.hpp"

namespace sievelet::graph {
namespace {

std::string counted(int64_t count, const char* noun) {
  return join(count, ' ', noun, count == 1 ? "" : "s");
}

std::string indented(const std::string& lines) {
  std::istringstream stream(lines);
  std::string text;
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with(' ')) text += "  " + line + '\n';  // leaves out the plans that lost
  }
  return text;
}

}  // namespace

std::string describe(const Definition& definition, const Schedule& schedule,
                     std::span<const std::string> plans) {
  std::ostringstream text;
  std::vector<bool> is_listed(definition.nodes().size());
  int kernels = 0;
  for (size_t index = 0; index < schedule.kernels.size(); ++index) {
    const Kernel& kernel = schedule.kernels[index];
    const bool launches = !is_view(definition.nodes()[kernel.nodes[0]].op);
    text << (launches ? join("kernel ", ++kernels) : "view");
    for (const int node : kernel.nodes) {
      text << (node == kernel.nodes[0] ? ": " : " + ") << definition.describe(node);
      is_listed[node] = true;
    }
    const ValueFacts& result = definition[kernel.result];
    text << " -> " << result.dtype << ' ' << describe(result.shape) << '\n';
    for (const std::string& note : kernel.notes) text << indented(note);
    if (kernel.x_as != none) {
      const int node = definition[kernel.x_as].node;
      text << "  does " << definition.describe(node) << " in its own pass over x\n";
      is_listed[node] = true;
    }
    if (kernel.feature_major) text << "  stays feature-major, for the sparse layer after it\n";
    if (kernel.weight && kernel.may_enlarge) {
      text << "  takes one more launch in a call where an operand enlarges the product\n";
    }
    if (!plans.empty()) text << indented(plans[index]);
  }
  int64_t nodes = 0;
  for (const int node : schedule.nodes) {
    if (definition.nodes()[node].inputs.empty()) continue;
    ++nodes;
    if (!is_listed[node]) {
      text << "folded: " << definition.describe(node) << ", since its readers take the bytes\n";
    }
  }
  return join("graph: ", counted(nodes, "node"), " in ", counted(kernels, "kernel"), ", with ",
              counted(schedule.buffers, "buffer"), ", on ", definition.device(), '\n', text.str());
}

}  // namespace sievelet::graph
