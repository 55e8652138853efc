#include "formats/json.hpp"
#include "formats/quoting.hpp"

#include <nlohmann/json.hpp>

namespace sievelet::formats {
namespace {

constexpr int max_depth = 16;

/// Found before parsing, because each level costs the parser far more than its one byte.
bool nests_too_deeply(std::string_view text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size() && depth <= max_depth; ++at) {
    if (text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += int(text[at] == '[' || text[at] == '{') - int(text[at] == ']' || text[at] == '}');
    }
  }
  return depth > max_depth;
}

}  // namespace

Json Json::parse(const std::string& place, std::string_view text) {
  if (nests_too_deeply(text)) fail(place, " nests more than ", max_depth, " levels, the limit");
  try {
    return {std::make_shared<const nlohmann::json>(nlohmann::json::parse(text)), place};
  } catch (const nlohmann::json::parse_error& error) {
    fail(place, " is not valid JSON, from its byte ", error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail(place, " holds a number too large for float64");
  }
}

std::optional<Json> Json::find(const std::string& key) const {
  if (!value_->is_object()) refuse("an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return Json({value_, &*found}, join(place_, '[', in_quotes(key), ']'));
}

Json Json::operator[](const std::string& key) const {
  std::optional<Json> found = find(key);
  if (!found) fail(place_, " has no ", in_quotes(key));
  return *std::move(found);
}

std::vector<std::string> Json::keys() const {
  if (!value_->is_object()) refuse("an object");
  std::vector<std::string> keys;
  for (const auto& item : value_->items()) keys.push_back(item.key());
  return keys;
}

std::vector<Json> Json::items(size_t most) const {
  if (!value_->is_array() || value_->size() > most) refuse(join("a list of at most ", most));
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_) {
    items.push_back({{value_, &item}, join(place_, '[', items.size(), ']')});
  }
  return items;
}

bool Json::is_text() const { return value_->is_string(); }

const std::string& Json::text() const {
  if (!is_text()) refuse("a string");
  return value_->get_ref<const std::string&>();
}

bool Json::boolean() const {
  if (!value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

double Json::real() const {
  if (!value_->is_number()) refuse("a number");
  return value_->get<double>();
}

int64_t Json::integer(int64_t lowest, int64_t highest) const {
  const bool fits = value_->is_number_unsigned() ? value_->get<uint64_t>() <= INT64_MAX
                                                 : value_->is_number_integer();
  if (!fits || value_->get<int64_t>() < lowest || value_->get<int64_t>() > highest) {
    refuse(join("a whole number from ", lowest, " to ", highest));
  }
  return value_->get<int64_t>();
}

void Json::refuse(std::string_view expected) const {
  const std::string found = value_->is_array()    ? join("a list of ", value_->size())
                            : value_->is_object() ? "an object"
                            : is_text()           ? in_quotes(text())
                                                  : value_->dump();
  fail(place_, " is ", found, "; expected ", expected);
}

std::string dumped(const nlohmann::json& value) {
  try {
    return value.dump();
  } catch (const nlohmann::json::type_error&) {
    fail("a name is not valid UTF-8; expected text that a safetensors file can hold");
  }
}

}  // namespace sievelet::formats
