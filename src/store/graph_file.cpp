#include "store/graph_file.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/error_context.hpp"
#include "formats/json.hpp"
#include "formats/quoting.hpp"
#include "graph/state.hpp"
#include "store/node_fields.hpp"

namespace sievelet::store {
namespace {

using formats::Json;
using graph::Dimension;
using graph::Node;
using graph::Operator;

template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;
template <class T>
concept List = std::ranges::range<T> && !std::same_as<T, std::string>;

template <class T>
nlohmann::json encode(const T& value) {
  if constexpr (Optional<T>) {
    return value ? encode(*value) : nlohmann::json();
  } else if constexpr (List<T>) {
    nlohmann::json list = nlohmann::json::array();
    for (const auto& item : value) list.push_back(encode(item));
    return list;
  } else if constexpr (std::same_as<T, Dimension>) {
    return value.symbol.empty() ? encode(value.extent) : encode(value.symbol);
  } else if constexpr (std::same_as<T, DType>) {
    return name_of(value);
  } else if constexpr (std::is_enum_v<T>) {
    for (const auto& [choice, spelling] : spellings(value)) {
      if (choice == value) return spelling;
    }
    fail("graph holds the option ", static_cast<int>(value), ", which has no name");
  } else if constexpr (std::floating_point<T>) {
    if (std::isfinite(value)) return value;
    return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";  // JSON has no such numbers
  } else {
    return value;
  }
}

double decode_real(const Json& json) {
  if (!json.is_text()) return json.real();
  if (json.text() == "nan") return NAN;
  if (json.text() != "inf" && json.text() != "-inf") json.refuse("a number");
  return json.text() == "inf" ? infinity : -infinity;
}

template <class T>
void decode(const Json& json, T& value) {
  if constexpr (List<T>) {
    const std::vector<Json> items = json.items();
    if constexpr (requires { value.resize(0); }) value.resize(items.size());
    if (items.size() != value.size()) json.refuse(join("a list of ", value.size()));
    for (size_t index = 0; index < items.size(); ++index) decode(items[index], value[index]);
  } else if constexpr (std::same_as<T, Dimension>) {
    value = json.is_text() ? Dimension(json.text()) : Dimension(json.integer(-1));
  } else if constexpr (std::same_as<T, DType>) {
    const std::string name = printable(json.text());
    value = with_error_context(json.place(), [&] { return dtype_named(name); });
  } else if constexpr (std::is_enum_v<T>) {
    std::string expected;
    for (const auto& [choice, spelling] : spellings(value)) {
      value = choice;
      if (spelling == json.text()) return;
      expected += join(expected.empty() ? "" : " or ", spelling);
    }
    json.refuse(expected);
  } else if constexpr (std::floating_point<T>) {
    value = static_cast<T>(decode_real(json));
  } else if constexpr (std::same_as<T, bool>) {
    value = json.boolean();
  } else if constexpr (std::integral<T>) {
    value = T(json.integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else {
    value = json.text();
  }
}

class GraphReader {
 public:
  GraphReader(const ArchiveReader& archive, Device device)
      : archive_(archive), loader_(archive, {.device = device}), graph_(device) {}

  Graph read() {
    const Json json = Json::parse(archive_.name() + ": sievelet.graph", archive_.graph());
    for (const Json& item : json["nodes"].items()) {
      const Node node = read_node(item);
      with_error_context(item.place(), [&] { graph_.state().add(node); });
    }
    std::vector<graph::Output> outputs;
    for (const Json& item : json["outputs"].items()) {
      outputs.push_back({item["name"].text(), int(item["value"].integer(0, INT32_MAX))});
    }
    with_error_context(json["outputs"].place(), [&] { graph_.state().finish(outputs); });
    return graph_;
  }

 private:
  Node read_node(const Json& json) {
    const std::string op = printable(json["op"].text());
    Node node{.op = with_error_context(json.place(), [&] { return graph::operator_named(op); })};
    for_each_field(node, [&]<class T>(const char* key, T& member) {
      if constexpr (Optional<T>) {
        member.reset();
        if (const auto given = json.find(key)) decode(*given, member.emplace());
      } else {
        decode(json[key], member);
      }
    });
    if (is_product(node.op)) {
      node.weight = graph_.state().add_weight(loader_.weight(entry_at(json["weight"], true)));
    }
    if (node.op == Operator::constant) {
      const Entry& entry = entry_at(json["array"], false);
      // The graph copies each constant, so a shared one could claim any amount of memory.
      if (!constants_.insert(entry.stored).second) json["array"].refuse("an array of its own");
      node.array = archive_.read_array(entry);
    }
    return node;
  }

  [[nodiscard]] const Entry& entry_at(const Json& index, bool is_weight) const {
    const std::vector<Entry>& entries = archive_.entries();
    if (index.integer() >= std::ssize(entries) || entries[index.integer()].is_weight != is_weight) {
      index.refuse(
          join("the index of ", is_weight ? "a weight" : "an array", " among the entries"));
    }
    return entries[index.integer()];
  }

  const ArchiveReader& archive_;
  Loader loader_;
  Graph graph_;
  std::set<std::string> constants_;
};

}  // namespace

void write_graph(const std::filesystem::path& path, const Graph& graph) {
  const Graph::State& state = graph.state();
  if (!state.is_finished()) fail("the graph has no outputs yet; expected set_outputs before save");
  const graph::Definition& definition = state.definition();
  ArchiveWriter archive;
  std::map<int, size_t> weight_entries;
  nlohmann::json nodes = nlohmann::json::array();
  for (Node node : definition.nodes()) {
    archive.require_version(format_of(node.op));
    nlohmann::json json = {{"op", name_of(node.op)}};
    for_each_field(node, [&](const char* key, const auto& member) { json[key] = encode(member); });
    const std::string name = node.label.empty() ? join(name_of(node.op), nodes.size()) : node.label;
    if (is_product(node.op)) {
      const auto [entry, is_new] = weight_entries.try_emplace(node.weight);
      if (is_new) entry->second = archive.add(name, definition.weights()[node.weight]);
      json["weight"] = entry->second;
    }
    if (node.op == Operator::constant) {
      json["array"] = archive.add(name, formats::Tensor::of(node.array));
    }
    nodes.push_back(std::move(json));
  }
  nlohmann::json outputs = nlohmann::json::array();
  for (const auto& [name, value] : state.declared_outputs()) {
    outputs.push_back({{"name", name}, {"value", value}});
  }
  archive.write(path, Kind::graph, formats::dumped({{"nodes", nodes}, {"outputs", outputs}}));
}

Graph read_graph(const ArchiveReader& archive, Device device) {
  return GraphReader(archive, device).read();
}

}  // namespace sievelet::store
