#pragma once

#include <stdexcept>
#include <string>

namespace sievelet {

/// What every function of the library throws.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    value,   ///< an invalid shape, number, device or file
    type,    ///< an unsupported element type
    memory,  ///< the device has no room
    device,  ///< the driver reported a failure
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace sievelet
