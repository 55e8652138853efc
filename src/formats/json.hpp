// Reading JSON from files that cannot be trusted, with errors that say where the fault is.
#pragma once

#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/errors.hpp"
#include "core/numbers.hpp"

namespace sievelet::formats {

/// A value within a document, which it keeps alive. Asking for the wrong type is an error.
class Json {
 public:
  /// `place` starts every message, as in "model.safetensors: header".
  static Json parse(const std::string& place, std::string_view text);

  [[nodiscard]] Json operator[](const std::string& key) const;
  /// Empty where the key is missing or null.
  [[nodiscard]] std::optional<Json> find(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  /// A longer list than `most` is an error, since each item carries a copy of its place.
  [[nodiscard]] std::vector<Json> items(size_t most = size_t{1} << 20) const;

  [[nodiscard]] bool is_text() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] int64_t integer(int64_t lowest = 0,
                                int64_t highest = std::numeric_limits<int64_t>::max()) const;

  [[nodiscard]] const std::string& place() const { return place_; }
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string place)
      : value_(std::move(value)), place_(std::move(place)) {}

  std::shared_ptr<const nlohmann::json> value_;
  std::string place_;
};

/// Compact JSON. Text that is not UTF-8 is an error.
std::string dumped(const nlohmann::json& value);

}  // namespace sievelet::formats
