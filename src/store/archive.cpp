#include "store/archive.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/error_context.hpp"
#include "formats/json.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"

namespace sievelet::store {
namespace {

constexpr std::string_view own_keys = "sievelet.";
constexpr const char* format_key = "sievelet.format";
constexpr const char* kind_key = "sievelet.kind";
constexpr const char* entries_key = "sievelet.entries";
constexpr const char* graph_key = "sievelet.graph";

constexpr std::array<std::string_view, 3> kind_names = {"weight", "checkpoint", "graph"};

/// `name`, with a number after it if that is needed to make it free.
template <class IsTaken>
std::string free_name(const std::string& name, size_t number, const IsTaken& is_taken) {
  std::string free = name;
  while (is_taken(free)) free = join(name, '~', number++);
  return free;
}

}  // namespace

std::string_view name_of(Kind kind) { return kind_names.at(static_cast<size_t>(kind)); }

bool is_archive(const formats::Safetensors& file) { return file.metadata.contains(format_key); }

size_t ArchiveWriter::add_entry(Entry entry) {
  entries_.push_back(std::move(entry));
  return entries_.size() - 1;
}

size_t ArchiveWriter::add(const std::string& name, const Weight& weight) {
  const auto [known, is_new] = weights_.try_emplace(&weight.packed(), weight, entries_.size());
  return is_new ? add(name, parts_of(weight)) : add_alias(name, known->second.second);
}

size_t ArchiveWriter::add(const std::string& name, const View& array) {
  const auto [known, is_new] = arrays_.try_emplace(
      join(array.data, array.device, array.dtype, array.shape, array.strides), entries_.size());
  return is_new ? add(name, formats::Tensor::of(array)) : add_alias(name, known->second);
}

size_t ArchiveWriter::add(const std::string& name, const formats::Tensor& tensor) {
  const std::string stored = free_name(name, entries_.size(), [this](const std::string& wanted) {
    return wanted == formats::metadata_key || file_.tensors.contains(wanted);
  });
  file_.tensors[stored] = tensor;
  return add_entry({name, false, stored});
}

size_t ArchiveWriter::add(const std::string& name,
                          const std::map<std::string, Array>& weight_parts) {
  const std::string stored = free_name(name, entries_.size(), [&](const std::string& wanted) {
    return std::ranges::any_of(weight_parts, [&](const auto& part) {
      return file_.tensors.contains(join(wanted, '.', part.first));
    });
  });
  for (const auto& [part, array] : weight_parts) {
    file_.tensors[join(stored, '.', part)] = formats::Tensor::of(array);
  }
  require_version(version_of(weight_parts));
  return add_entry({name, true, stored});
}

size_t ArchiveWriter::add_alias(const std::string& name, size_t index) {
  return add_entry({name, entries_.at(index).is_weight, entries_.at(index).stored});
}

void ArchiveWriter::set_metadata(const std::string& key, std::string value) {
  file_.metadata[key] = std::move(value);
}

void ArchiveWriter::write(const std::filesystem::path& path, Kind kind, const std::string& graph) {
  nlohmann::json entries = nlohmann::json::array();
  for (const Entry& entry : entries_) {
    entries.push_back({{"name", entry.name}, {entry.is_weight ? "weight" : "array", entry.stored}});
  }
  file_.metadata[format_key] = std::to_string(version_);
  file_.metadata[kind_key] = name_of(kind);
  file_.metadata[entries_key] = formats::dumped(entries);
  if (kind == Kind::graph) file_.metadata[graph_key] = graph;
  formats::write_safetensors(path, file_);
}

ArchiveReader::ArchiveReader(const std::filesystem::path& path)
    : name_(path.string()), file_(formats::open_safetensors(path)) {
  if (!is_archive(file_)) {
    fail(name_, ": is a safetensors file without \"", format_key, "\" in its metadata; expected ",
         "one from sievelet's save, or from `sievelet pack`");
  }
  const auto version = formats::parse_integer(required(format_key));
  if (!version) {
    fail(name_, ": has format version ", in_quotes(required(format_key)),
         "; expected a whole number up to ", format_version);
  }
  version_ = *version;
  with_error_context(name_, [this] { check_version(version_); });
  const auto* kind = std::ranges::find(kind_names, required(kind_key));
  if (kind == kind_names.end()) {
    fail(name_, ": holds a ", in_quotes(required(kind_key)),
         "; expected a weight, a checkpoint or a graph");
  }
  kind_ = static_cast<Kind>(kind - kind_names.begin());
  read_entries();
  check_tensors();
}

void ArchiveReader::read_entries() {
  const auto list = formats::Json::parse(join(name_, ": ", entries_key), required(entries_key));
  std::set<std::string> names;
  for (const formats::Json& item : list.items()) {
    const bool is_weight = item.find("weight").has_value();
    entries_.push_back(
        {item["name"].text(), is_weight, item[is_weight ? "weight" : "array"].text()});
    // In a graph names are only labels.
    if (kind_ != Kind::graph && !names.insert(entries_.back().name).second) {
      item["name"].refuse("a name that no other entry has");
    }
  }
  if (kind_ == Kind::weight && (entries_.size() != 1 || !entries_[0].is_weight)) {
    list.refuse("one weight");
  }
}

void ArchiveReader::check_tensors() {
  std::set<std::string> used;
  const auto find = [&](const std::string& tensor) -> const formats::Tensor* {
    const auto found = file_.tensors.find(tensor);
    if (found == file_.tensors.end()) return nullptr;
    used.insert(tensor);
    return &found->second;
  };
  for (const Entry& entry : entries_) {
    with_error_context(place_of(entry), [&] {
      if (entry.is_weight) {
        weights_.try_emplace(entry.stored, [&](const std::string& part) {
          return find(join(entry.stored, '.', part));
        });
      } else if (find(entry.stored) == nullptr) {
        fail("the tensor ", in_quotes(entry.stored), " is missing");
      }
    });
  }
  for (const auto& [tensor, ignored] : file_.tensors) {
    if (!used.contains(tensor)) {
      fail(name_, ": the tensor ", in_quotes(tensor), " belongs to nothing in ", entries_key);
    }
  }
}

void ArchiveReader::expect(Kind kind) const {
  if (kind != kind_) fail(name_, ": holds a ", name_of(kind_), "; expected a ", name_of(kind));
}

const std::string& ArchiveReader::required(const std::string& key) const {
  const auto found = file_.metadata.find(key);
  if (found == file_.metadata.end()) fail(name_, ": its metadata has no \"", key, '"');
  return found->second;
}

std::map<std::string, std::string> ArchiveReader::metadata() const {
  auto others = file_.metadata;
  std::erase_if(others, [](const auto& item) { return item.first.starts_with(own_keys); });
  return others;
}

const std::string& ArchiveReader::graph() const { return required(graph_key); }

const WeightParts& ArchiveReader::parts(const Entry& entry) const {
  return weights_.at(entry.stored);
}

const formats::Tensor& ArchiveReader::tensor(const Entry& entry) const {
  return file_.tensors.at(entry.stored);
}

std::string ArchiveReader::place_of(const Entry& entry) const {
  return join(name_, entry.is_weight ? ": weight " : ": array ", in_quotes(entry.name));
}

Weight ArchiveReader::read_weight(const Entry& entry, const PackOptions& placement) const {
  return with_error_context(place_of(entry), [&] { return parts(entry).pack(placement); });
}

Array ArchiveReader::read_array(const Entry& entry) const {
  return with_error_context(place_of(entry), [&] { return tensor(entry).read(); });
}

const Weight& Loader::weight(const Entry& entry) {
  if (const auto known = weights_.find(entry.stored); known != weights_.end()) return known->second;
  return weights_.emplace(entry.stored, archive_.read_weight(entry, placement_)).first->second;
}

const Array& Loader::array(const Entry& entry) {
  const auto [known, is_new] = arrays_.try_emplace(entry.stored);
  if (is_new) {
    const Device device = placement_.device.value_or(Device::cpu());
    const Array host = archive_.read_array(entry);
    known->second = device.is_cuda() ? Array::copy_of(host, device) : host;
  }
  return known->second;
}

}  // namespace sievelet::store
