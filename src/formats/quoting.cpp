#include "formats/quoting.hpp"

#include <nlohmann/json.hpp>

namespace sievelet {

std::string printable(std::string_view text) {
  // DEL and the C1 controls pass through JSON unless everything beyond ASCII is escaped.
  const bool to_ascii = text.find_first_of("\x7F\xC2") != std::string_view::npos;
  const std::string escaped =
      nlohmann::json(text).dump(-1, ' ', to_ascii, nlohmann::json::error_handler_t::replace);
  return escaped.substr(1, escaped.size() - 2);
}

std::string in_quotes(std::string_view text) {
  constexpr size_t longest = 200;
  return '"' + printable(text.substr(0, longest)) + (text.size() > longest ? "...\"" : "\"");
}

}  // namespace sievelet
