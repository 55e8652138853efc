#include "formats/npy.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/views.hpp"
#include "formats/file.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"

namespace sievelet::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";

struct Code {
  std::string_view letters;
  DType dtype;
};
/// A type is written with the first of its codes.
constexpr std::array<Code, 12> codes = {{{"b1", DType::boolean},
                                         {"i1", DType::int8},
                                         {"u1", DType::uint8},
                                         {"i4", DType::int32},
                                         {"i8", DType::int64},
                                         {"f2", DType::float16},
                                         {"f4", DType::float32},
                                         {"f8", DType::float64},
                                         {"i2", DType::int64},
                                         {"u2", DType::int64},
                                         {"u4", DType::int64},
                                         {"u8", DType::int64}}};

/// The Python dictionary at the head of the file.
class Header {
 public:
  Header(const std::string& name, std::string_view text) : name_(name), text_(text) {}

  /// What follows `'key':`, up to and without the first of `ends` past its first letter.
  [[nodiscard]] std::string_view value(std::string_view key, std::string_view ends) const {
    const size_t colon = text_.find(':', text_.find(key));
    const std::string_view rest =
        colon == std::string_view::npos ? "" : trimmed(text_.substr(colon + 1));
    const size_t end = rest.find_first_of(ends, 1);
    if (end == std::string_view::npos) fail(name_, ": the .npy header has no ", key);
    return rest.substr(0, end);
  }

  [[nodiscard]] Shape shape() const {
    std::string list(value("shape", ")").substr(1));
    std::erase(list, 'L');  // as Python 2 wrote long integers
    TextReader extents(name_, list, "");
    Shape shape;
    while (!extents.at_end()) {
      if (shape.rank() == Shape::max_rank) {
        fail(name_, ": the array has more than ", Shape::max_rank, " axes, which is the limit");
      }
      shape.push_back(extents.integer("an extent", 0, int64_t{1} << 40));
    }
    return shape;
  }

  [[nodiscard]] bool is_column_major() const {
    const std::string_view flag = trimmed(value("fortran_order", ",}"));
    if (flag != "True" && flag != "False") {
      fail(name_, ": fortran_order is ", in_quotes(flag), "; expected True or False");
    }
    return flag == "True";
  }

 private:
  const std::string& name_;
  std::string_view text_;
};

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

Shape reversed(const Shape& shape) {
  Shape result;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) result.push_back(shape[axis]);
  return result;
}

Array decode(std::string_view body, const Code& code, bool big_endian, const Shape& shape) {
  Array array(code.dtype, shape);
  const size_t stored = code.letters[1] - '0';
  const size_t size = size_of(code.dtype);
  if (!big_endian && stored == size) {
    std::memcpy(array.data, body.data(), array.bytes().size());
    return array;
  }
  for (size_t index = 0; index * size < array.bytes().size(); ++index) {
    uint64_t bits = little_endian(body.substr(index * stored, stored));
    if (big_endian) bits = __builtin_bswap64(bits) >> (64 - 8 * stored);
    if (code.letters == "i2") bits = static_cast<int16_t>(bits);
    std::memcpy(&array.bytes()[index * size], &bits, size);
  }
  return array;
}

}  // namespace

bool is_npy(const std::filesystem::path& path) { return extension_of(path) == ".npy"; }

Array parse_npy(const std::string& name, std::string_view bytes) {
  if (bytes.starts_with("PK\3\4")) {
    fail(name, ": is a zip archive, as numpy.savez writes; expected one array, from numpy.save");
  }
  if (bytes.size() < 12 || !bytes.starts_with(magic)) {
    fail(name, ": is not a .npy file; expected one written by numpy.save");
  }
  const int version = static_cast<uint8_t>(bytes[6]);
  if (version < 1 || version > 3) fail(name, ": has .npy version ", version, "; expected 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  const size_t length = little_endian(bytes.substr(8, start - 8));
  if (length > bytes.size() - start) fail(name, ": ends inside its .npy header");
  const Header header(name, bytes.substr(start, length));
  const std::string_view body = bytes.substr(start + length);

  const std::string_view description = header.value("descr", "'\"");
  if (description.starts_with('[')) {
    fail(name, ": holds records with named fields; expected a plain array of numbers");
  }
  const std::string_view type = description.substr(1);
  const auto* code = std::find_if(codes.begin(), codes.end(), [type](const Code& candidate) {
    return type.size() == 3 && type.ends_with(candidate.letters);
  });
  if (code == codes.end()) {
    fail(name, ": holds elements of type ", in_quotes(type),
         type.ends_with("c8") || type.ends_with("c16") ? " (complex)" : "",
         "; expected booleans, integers or real floats");
  }
  const Shape shape = header.shape();
  double promised = code->letters[1] - '0';
  double spanned = 1;  // what the strides of an empty array are computed from
  for (const int64_t extent : shape) {
    promised *= static_cast<double>(extent);
    spanned *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  if (promised > static_cast<double>(body.size())) {
    fail(name, ": the header promises shape ", shape, ", but only ", body.size(), " bytes follow");
  }
  if (spanned > 0x1p56) fail(name, ": has shape ", shape, "; the limit is 2^56 elements");
  Array array = decode(body, *code, type.starts_with('>'), shape);
  if (code->letters == "u8" &&
      std::ranges::any_of(array.as<int64_t>(), [](int64_t value) { return value < 0; })) {
    fail(name, ": holds a uint64 of 2^63 or more; expected values that int64 can hold");
  }
  if (!header.is_column_major()) return array;
  array.strides = reversed(row_major_strides(reversed(shape)));
  return Array::copy_of(array);
}

Array read_npy(const std::filesystem::path& path) {
  return parse_npy(path.string(), read_file(path));
}

void write_npy(const std::filesystem::path& path, const View& array) {
  const auto* code = std::find_if(codes.begin(), codes.end(), [&array](const Code& candidate) {
    return candidate.dtype == array.dtype;
  });
  if (code == codes.end()) fail_type(path.string(), ": a .npy file cannot hold ", array.dtype);
  std::string header = join("{'descr': '<", code->letters, "', 'fortran_order': False, 'shape': (");
  for (const int64_t extent : array.shape) header += join(extent, ", ");
  header += ")}";
  constexpr size_t preamble = 10;
  header.resize(round_up(preamble + header.size() + 1, 64) - preamble, ' ');
  header.back() = '\n';
  const std::string start = join(magic, '\1', '\0', static_cast<char>(header.size()),
                                 static_cast<char>(header.size() >> 8), header);
  const Array host = Array::copy_of(array);
  write_file(path, [&](const Sink& sink) {
    sink(std::as_bytes(std::span(start)));
    sink(host.bytes());
  });
}

}  // namespace sievelet::formats
