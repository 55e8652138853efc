// A weight as a few plain tensors: its form in files, and in a `state_dict`. docs/files.md is the
// specification, and what a released version of it says can never change.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/numbers.hpp"
#include "formats/safetensors.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::store {

/// The newest format that this release reads. It writes the oldest that can hold what is saved.
inline constexpr int64_t format_version = 2;

void check_version(int64_t version);

/// Host arrays named "header", "values", "scale" and so on. Synchronous.
std::map<std::string, Array> parts_of(const Weight& weight);
/// The format that such parts are in.
int64_t version_of(const std::map<std::string, Array>& parts);

/// Parts whose types and shapes agree with their header. No other part has been read yet.
class WeightParts {
 public:
  /// `find` gives null for a part that is not there.
  explicit WeightParts(const std::function<const formats::Tensor*(const std::string&)>& find);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int vector() const { return vector_; }
  [[nodiscard]] bool is_two_four() const { return tensors_.contains("positions"); }
  [[nodiscard]] int rotation() const { return rotation_; }
  [[nodiscard]] const std::map<std::string, formats::Tensor>& tensors() const { return tensors_; }

  /// Reads the parts and checks their contents. `placement` gives the device and the buffer.
  [[nodiscard]] Weight pack(const PackOptions& placement) const;

 private:
  Shape shape_;
  DType dtype_ = DType::float32;
  int vector_ = dense_vector;
  bool has_gate_ = false;
  int rotation_ = 0;
  std::map<std::string, formats::Tensor> tensors_;
};

}  // namespace sievelet::store
