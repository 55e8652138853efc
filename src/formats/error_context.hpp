#pragma once

#include <string>

#include "core/errors.hpp"

namespace sievelet {

/// Runs `work`, and puts `place` in front of any complaint about its input, which is then a
/// bad value even where its type was at fault.
template <class Work>
auto with_error_context(const std::string& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::value && error.kind() != Error::Kind::type) throw;
    fail(place, ": ", error.what());
  }
}

}  // namespace sievelet
