// Throwing errors whose messages are put together from whatever can be printed.
#pragma once

#include <sstream>
#include <string>

#include "sievelet/error.hpp"

namespace sievelet {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(Error::Kind::value, join(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail_type(const Parts&... parts) {
  throw Error(Error::Kind::type, join(parts...));
}

}  // namespace sievelet
