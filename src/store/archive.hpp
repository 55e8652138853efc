// A sievelet file: safetensors, whose metadata says which tensors make up which weights and arrays.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "formats/safetensors.hpp"
#include "store/weight_parts.hpp"

namespace sievelet::store {

/// What was saved.
enum class Kind : uint8_t { weight, checkpoint, graph };

std::string_view name_of(Kind kind);

struct Entry {
  std::string name;
  bool is_weight = false;
  /// The name of the array's tensor, or what stands before the dot in those of the weight's.
  /// Entries that share it are one object.
  std::string stored;
};

/// Whether sievelet wrote the file.
bool is_archive(const formats::Safetensors& file);

class ArchiveWriter {
 public:
  // Each returns the index of the new entry. What has been added before is not stored again.
  // A view is read by `write`.
  size_t add(const std::string& name, const Weight& weight);
  size_t add(const std::string& name, const View& array);

  // These are stored whatever came before.
  size_t add(const std::string& name, const formats::Tensor& tensor);
  size_t add(const std::string& name, const std::map<std::string, Array>& weight_parts);

  /// Another name for entry `index`.
  size_t add_alias(const std::string& name, size_t index);

  /// Makes the file's format at least `version`. Weights see to that themselves.
  void require_version(int64_t version) { version_ = std::max(version_, version); }

  void set_metadata(const std::string& key, std::string value);
  void write(const std::filesystem::path& path, Kind kind, const std::string& graph = {});

 private:
  size_t add_entry(Entry entry);

  formats::Safetensors file_;
  int64_t version_ = 1;
  std::vector<Entry> entries_;
  /// The first entry of each. A weight is held, so that no other can take its address.
  std::map<const Weight::Packed*, std::pair<Weight, size_t>> weights_;
  std::map<std::string, size_t> arrays_;  ///< by their address, type, shape and strides
};

/// Opening checks all that can be checked without reading any values.
class ArchiveReader {
 public:
  explicit ArchiveReader(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int64_t version() const { return version_; }
  [[nodiscard]] Kind kind() const { return kind_; }
  void expect(Kind kind) const;
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  /// The metadata that is not sievelet's own.
  [[nodiscard]] std::map<std::string, std::string> metadata() const;
  /// The JSON that describes a graph.
  [[nodiscard]] const std::string& graph() const;

  [[nodiscard]] const WeightParts& parts(const Entry& entry) const;
  [[nodiscard]] const formats::Tensor& tensor(const Entry& entry) const;

  /// Each call reads the entry anew. `placement` gives the device and the buffer.
  [[nodiscard]] Weight read_weight(const Entry& entry, const PackOptions& placement) const;
  [[nodiscard]] Array read_array(const Entry& entry) const;

 private:
  [[nodiscard]] const std::string& required(const std::string& key) const;
  [[nodiscard]] std::string place_of(const Entry& entry) const;
  void read_entries();
  void check_tensors();

  std::string name_;
  formats::Safetensors file_;
  int64_t version_ = 0;
  Kind kind_ = Kind::weight;
  std::vector<Entry> entries_;
  std::map<std::string, WeightParts> weights_;
};

/// Brings entries to a device, each stored object once.
class Loader {
 public:
  Loader(const ArchiveReader& archive, PackOptions placement)
      : archive_(archive), placement_(std::move(placement)) {}

  const Weight& weight(const Entry& entry);
  const Array& array(const Entry& entry);

 private:
  const ArchiveReader& archive_;
  PackOptions placement_;
  std::map<std::string, Weight> weights_;
  std::map<std::string, Array> arrays_;
};

}  // namespace sievelet::store
