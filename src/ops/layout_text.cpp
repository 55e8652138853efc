#include "ops/layout_text.hpp"

#include <array>
#include <bit>
#include <limits>
#include <sstream>
#include <type_traits>

#include "core/checks.hpp"
#include "device/facts.hpp"
#include "ops/weight.hpp"

namespace sievelet {
namespace {

template <size_t... Indices>
FormatLayout format_at(size_t index, std::index_sequence<Indices...> /*all*/) {
  return std::array{FormatLayout(std::in_place_index<Indices>)...}.at(index);
}

/// Calls `visit` with the number of a format, and then with each word of its layout.
template <class Visit>
void visit_format(FormatLayout& format, Visit visit) {
  constexpr size_t count = std::variant_size_v<FormatLayout>;
  size_t index = format.index();
  visit(index);
  if (index != format.index()) format = format_at(index, std::make_index_sequence<count>());
  const auto visit_words = [&]<class Own>(Own& own) {
    if constexpr (!std::is_empty_v<Own>) {
      static_assert(std::has_unique_object_representations_v<Own>, "padding has no fixed value");
      auto words = std::bit_cast<std::array<int64_t, sizeof(Own) / 8>>(own);
      for (int64_t& word : words) visit(word);
      own = std::bit_cast<Own>(words);
    }
  };
  std::visit(visit_words, format);
}

/// Calls `visit` with all that a weight is beside its bytes. The bindings stop compiling when a
/// struct gains a field, which would otherwise let two different weights pass for one.
template <class Visit>
void visit_fields(Weight::Packed& packed, Visit visit) {
  auto& [layout, device, data, owned, dtype, rows, asked, vector, density, has_gate, rotation,
         filter] = packed;
  auto& [type, features, depth, bytes, values, quantization, format] = layout;
  auto& [element, scaling, has_zero_points, pattern, strip] = type;
  auto& [channels, height, width] = filter;
  auto& [scales, zero_points, sums] = quantization;
  [&](auto&... fields) {
    (visit(fields), ...);
  }(rows, depth, dtype, asked, vector, density, has_gate, rotation, device.kind, device.index,
    element, scaling, has_zero_points, pattern, strip, features, bytes, values, scales, zero_points,
    sums, channels, height, width);
  visit_format(format, visit);
}

/// How a field is written down.
template <class Field>
using Number = std::conditional_t<std::is_floating_point_v<Field>, double, int64_t>;

}  // namespace

std::string layout_of(const Weight& weight) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::max_digits10);
  text << version();
  Weight::Packed packed = weight.packed();
  visit_fields(packed, [&]<class T>(T& field) { text << ' ' << static_cast<Number<T>>(field); });
  return text.str();
}

Weight read_layout(const std::string& layout) {
  std::istringstream text(layout);
  std::string writer;
  text >> writer;
  Weight::Packed packed;
  visit_fields(packed, [&]<class T>(T& field) {
    Number<T> number = 0;
    text >> number;
    field = static_cast<T>(number);
  });
  if (writer != version() || text.fail() || !text.eof()) {
    fail("layout is '", layout, "'; expected one that sievelet ", version(), " wrote");
  }
  return Weight(std::make_shared<const Weight::Packed>(packed));
}

Weight weight_over(const Weight& weight, const View& bytes) {
  Weight::Packed packed = weight.packed();
  if (bytes.device != packed.device &&
      facts_of(bytes.device).architecture == facts_of(packed.device).architecture) {
    packed.device = bytes.device;  // a program may be loaded on another GPU of its kind
  }
  check_array("weight", bytes, {DType::uint8}, packed.device);
  check_shape("weight", bytes.shape, {static_cast<int64_t>(packed.layout.bytes)});
  if (bytes.strides[0] != 1 ||
      reinterpret_cast<std::uintptr_t>(bytes.data) % least_weight_alignment != 0) {
    fail("weight is at ", bytes.data, " with stride ", bytes.strides[0],
         "; expected contiguous bytes at a multiple of ", least_weight_alignment);
  }
  packed.data = static_cast<const uint8_t*>(bytes.data);
  packed.owned = {};
  return Weight(std::make_shared<const Weight::Packed>(packed));
}

}  // namespace sievelet
