#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "box_text.hpp"
#include "formats/text.hpp"

namespace sievelet::cli {
namespace {

using Json = nlohmann::json;

/// Takes the results as the parser meets them. A whole document in memory would take ten times the
/// file's size, most of it for masks that are not needed.
class CocoReader final : public nlohmann::json_sax<Json> {
 public:
  CocoReader(const std::string& name, std::string_view bytes)
      : name_(name), stream_(formats::as_utf8(name, bytes)) {}

  BoxFile read() && {
    Json::sax_parse(stream_, this, Json::input_format_t::json, /*strict=*/true,
                    /*ignore_comments=*/true);
    if (!has_list_) refuse(0, R"(there is no list of results, alone or as "annotations")");
    BoxFile file = std::move(list_).finish(BoxFormat::xywh);
    file.has_names = true;
    coco_.text = std::move(stream_).str();
    file.coco = std::move(coco_);
    return file;
  }

  bool null() override { return take("", std::nullopt); }
  bool boolean(bool value) override { return take(value ? "true" : "false", std::nullopt); }
  bool number_integer(int64_t value) override { return take(std::to_string(value), value); }
  bool number_unsigned(uint64_t value) override { return take(std::to_string(value), value); }
  bool number_float(double value, const std::string& text) override { return take(text, value); }
  bool string(std::string& text) override { return take(text, formats::parse_real(text)); }
  bool binary(binary_t& /*bytes*/) override { return true; }

  bool start_object(size_t /*size*/) override {
    if (level() == Level::list) {
      result_ = {.start = position()};
    } else {
      take_nested();
    }
    return enter();
  }

  bool key(std::string& key) override {
    if (level() != Level::result && depth_ != 1) return true;
    key_ = formats::lower_case(key);
    const bool is_used = level() == Level::result && (is_name() || is("bbox") || is("score"));
    if (is_used && !result_.keys.insert(key_).second) {
      refuse(position(), "result ", count_, " has \"", key_, "\" twice; expected it once");
    }
    return true;
  }

  bool end_object() override {
    if (level() == Level::result) {
      if (result_.coordinates != 4 || !result_.has_score) refuse_result(result_.start);
      list_.add(result_.box);
      coco_.results.push_back({result_.start, position() + 1});
      ++count_;
    }
    --depth_;
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (level() == Level::outside && (depth_ == 0 || (depth_ == 1 && is("annotations")))) {
      if (has_list_) refuse(position(), R"(there is a second "annotations"; expected one)");
      has_list_ = true;
      list_depth_ = depth_ + 1;
      coco_.list.begin = position() + 1;
    } else if (level() != Level::result || !is("bbox")) {
      take_nested();
    }
    return enter();
  }

  bool end_array() override {
    if (level() == Level::list) {
      list_depth_ = 0;
      coco_.list.end = position();
    }
    --depth_;
    return true;
  }

  bool parse_error(size_t at, const std::string& /*token*/, const Json::exception& error) override {
    // The library says "[name] place: cause - detail; last read: bytes of the file".
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    const size_t dash = cause.find(" - ");
    refuse(at - 1, "this is not JSON: ",
           dash == std::string_view::npos ? "a number is too large" : cause.substr(dash + 3));
  }

 private:
  static constexpr int max_depth = 32;

  /// What the next value would be a part of. Deeper levels have no name.
  enum class Level : int8_t { outside = -1, list, result, field };

  struct Result {
    size_t start = 0;
    BoxList::Box box = {};
    size_t coordinates = 0;
    bool has_score = false;
    std::set<std::string> keys = {};
  };

  [[nodiscard]] Level level() const {
    return list_depth_ == 0 ? Level::outside : static_cast<Level>(depth_ - list_depth_);
  }
  [[nodiscard]] bool is(std::string_view key) const { return key_ == key; }
  [[nodiscard]] bool is_name() const { return is("category_id") || is("image_id"); }
  /// Of the last byte that the parser took.
  size_t position() {
    return size_t(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)) - 1;
  }

  bool enter() {
    if (++depth_ > max_depth) {
      refuse(position(), "this nests deeper than ", max_depth, ", which is the limit");
    }
    return true;
  }

  bool take(const std::string& text, std::optional<double> number) {
    const std::optional<float> value = as_float32(number);
    if (level() == Level::list) refuse_result(position());
    if (level() == Level::field && is("bbox")) {
      if (!value || result_.coordinates == 4) refuse_result(result_.start);
      result_.box.coordinates[result_.coordinates++] = *value;
    }
    if (level() != Level::result) return true;
    if (is("category_id")) result_.box.class_name = text;
    if (is("image_id")) result_.box.image_names = {text};
    if (is("score") && value) {
      result_.box.score = *value;
      result_.has_score = true;
    }
    return true;
  }

  /// A list or an object, where none is needed.
  void take_nested() {
    if (level() == Level::result && is_name()) {
      refuse(position(), "result ", count_, " has a list or an object as its \"", key_,
             "\"; expected a number or a string");
    }
    if (level() == Level::result && is("bbox")) refuse_result(result_.start);
    take("", std::nullopt);
  }

  [[noreturn]] void refuse_result(size_t at) const {
    refuse(at, "result ", count_,
           R"( lacks a "bbox" of 4 numbers or a "score"; expected both, within float32's range)");
  }

  template <class... Parts>
  [[noreturn]] void refuse(size_t at, const Parts&... parts) const {
    fail(name_, ":", formats::line_at(stream_.view(), at), ": ", parts...);
  }

  const std::string& name_;
  std::istringstream stream_;
  BoxList list_;
  CocoText coco_;
  int depth_ = 0;
  int list_depth_ = 0;  ///< 0 outside the list of results
  bool has_list_ = false;
  std::string key_;  ///< the last of a result, or of the outermost object
  Result result_;
  int64_t count_ = 0;
};

}  // namespace

std::string CocoText::with_only(const std::vector<int64_t>& kept) const {
  std::string document = text.substr(0, list.begin);
  for (const int64_t& index : kept) {
    const auto [begin, end] = results[index];
    document.append(&index == kept.data() ? "\n" : ",\n").append(text, begin, end - begin);
  }
  return document.append("\n").append(text, list.end);
}

BoxFile parse_coco(const std::string& name, std::string_view bytes) {
  return CocoReader(name, bytes).read();
}

}  // namespace sievelet::cli
