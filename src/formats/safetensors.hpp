// The safetensors format: the length of a JSON header, the header, then the tensors' bytes.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/file.hpp"
#include "sievelet/array.hpp"

namespace sievelet::formats {

/// A tensor whose bytes are fetched when they are needed. It may be of a type or a rank that an
/// `Array` cannot have, so that it can be copied from file to file.
struct Tensor {
  std::string type;  ///< as the format spells it, such as "BF16"
  std::vector<std::int64_t> extents;
  std::int64_t size = 0;  ///< in bytes
  /// A row-major host array that holds the bytes.
  std::function<Array()> fetch;

  /// `array` is on any device, and must outlive the result.
  static Tensor of(const View& array);
  static Tensor of(const Array& array);

  /// Empty for a type that `DType` lacks.
  [[nodiscard]] std::optional<DType> dtype() const;
  [[nodiscard]] Shape shape() const;
  /// The values. Integer types that `DType` lacks become int64.
  [[nodiscard]] Array read() const;
};

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

inline constexpr std::string_view metadata_key = "__metadata__";

/// Reads and checks the header alone. The tensors keep the file open.
Safetensors open_safetensors(const std::filesystem::path& path);

/// Fetches one tensor at a time.
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace sievelet::formats
