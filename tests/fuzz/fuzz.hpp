// What every fuzzer asks of its reader: a sound result, or an error that is fit to show.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>

#include "sievelet/error.hpp"

namespace sievelet::fuzz {

inline void require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "broken promise: " << promise << '\n';
  std::abort();
}

/// Runs `read`. It may refuse the file, in a line that names it and cannot steer a terminal.
template <class Read>
bool accepts(const std::string& name, const Read& read) {
  try {
    read();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.starts_with(name), std::string("the file is named in: ") + error.what());
    require(std::ranges::none_of(message, [](uint8_t byte) { return byte < ' ' || byte == 0x7F; }),
            std::string("there is no control character in: ") + error.what());
    return false;
  }
}

/// Each fuzzer defines this.
void try_file(std::string_view bytes);

}  // namespace sievelet::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): a fuzzer is one source file.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  sievelet::fuzz::try_file({bytes, size});
  return 0;
}
