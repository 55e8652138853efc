// Text from a file or a user, made safe to print.
#pragma once

#include <string>
#include <string_view>

namespace sievelet {

/// `text` as valid UTF-8 on one line, with its control characters escaped as in JSON.
std::string printable(std::string_view text);

/// The same in quotes and cut short, for a message.
std::string in_quotes(std::string_view text);

}  // namespace sievelet
