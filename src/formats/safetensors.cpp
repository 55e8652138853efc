#include "formats/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/views.hpp"
#include "formats/json.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"

namespace sievelet::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t length_bytes = 8;
constexpr int64_t max_header_bytes = 100'000'000;  // the format's own limit
constexpr size_t max_axes = 64;                    // numpy's

struct Type {
  std::string_view name;
  int bits;
  std::optional<DType> dtype = {};
};
constexpr auto types = std::to_array<Type>({{"BOOL", 8, DType::boolean},
                                            {"I8", 8, DType::int8},
                                            {"U8", 8, DType::uint8},
                                            {"I32", 32, DType::int32},
                                            {"I64", 64, DType::int64},
                                            {"F16", 16, DType::float16},
                                            {"BF16", 16, DType::bfloat16},
                                            {"F32", 32, DType::float32},
                                            {"F64", 64, DType::float64},
                                            {"I16", 16},
                                            {"U16", 16},
                                            {"U32", 32},
                                            {"U64", 64},
                                            {"C64", 64},
                                            {"F4", 4},
                                            {"F6_E2M3", 6},
                                            {"F6_E3M2", 6},
                                            {"F8_E4M3", 8},
                                            {"F8_E4M3FNUZ", 8},
                                            {"F8_E5M2", 8},
                                            {"F8_E5M2FNUZ", 8},
                                            {"F8_E8M0", 8}});

const Type* type_named(std::string_view name) {
  const auto* type = std::ranges::find(types, name, &Type::name);
  return type == types.end() ? nullptr : type;
}

template <class Narrow>
Array widened(const Array& bytes, const Shape& shape) {
  Array wide(DType::int64, shape);
  std::ranges::copy(bytes.as<Narrow>(), wide.as<int64_t>().begin());
  return wide;
}

std::string read_header(const InputFile& file) {
  std::string start(std::min<int64_t>(file.size(), length_bytes + 1), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.size() <= length_bytes) {
    fail(file.name(), ": is truncated: it has ", file.size(),
         " bytes, too few for a safetensors header");
  }
  if (start == "version h") {
    fail(file.name(), ": is a Git LFS pointer; expected the file itself, from `git lfs pull`");
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (start.back() != '{' && !trimmed(start.substr(length_bytes)).empty()) {
    fail(file.name(), ": is not a safetensors file; it starts with ", in_quotes(start));
  }
  if (length > max_header_bytes) {
    fail(file.name(), ": claims a header of ", length, " bytes; the limit of safetensors is ",
         max_header_bytes);
  }
  if (static_cast<int64_t>(length) > file.size() - length_bytes) {
    fail(file.name(), ": is truncated: its header has ", length, " bytes, but only ",
         file.size() - length_bytes, " are there");
  }
  std::string header(length, '\0');
  file.read(length_bytes, std::as_writable_bytes(std::span(header)));
  return header;
}

/// Where a tensor lies among the bytes that follow the header.
struct Stretch {
  int64_t begin;
  int64_t end;
  std::string name;
};

/// The tensor without its bytes, and where they begin.
std::pair<Tensor, int64_t> parse_tensor(const Json& entry) {
  Tensor tensor{.type = entry["dtype"].text()};
  const Type* type = type_named(tensor.type);
  if (type == nullptr) entry["dtype"].refuse("a type of safetensors, such as F32");
  for (const Json& extent : entry["shape"].items(max_axes)) {
    tensor.extents.push_back(extent.integer());
  }
  int64_t bits = std::ranges::count(tensor.extents, 0) > 0 ? 0 : type->bits;
  for (const int64_t extent : tensor.extents) {
    if (__builtin_mul_overflow(bits, extent, &bits)) {
      fail(entry.place(), " has a shape with more elements than a file can hold");
    }
  }
  const std::vector<Json> offsets = entry["data_offsets"].items(2);
  if (offsets.size() != 2) entry["data_offsets"].refuse("a beginning and an end");
  const int64_t begin = offsets[0].integer();
  tensor.size = offsets[1].integer(begin) - begin;
  if (bits % 8 != 0 || bits / 8 != tensor.size) {
    fail(entry.place(), " has ", tensor.size, " bytes, but its type and shape take ",
         ceil_div(static_cast<uint64_t>(bits), 8U));
  }
  return {tensor, begin};
}

/// That the tensors fill the rest of the file, each byte once. No file can so claim more memory
/// than its own size.
void check_coverage(const std::string& name, std::vector<Stretch> stretches, int64_t available) {
  std::ranges::sort(stretches, {}, [](const Stretch& s) { return std::pair(s.begin, s.end); });
  int64_t reached = 0;
  for (const Stretch& stretch : stretches) {
    if (stretch.begin != reached) {
      fail(name, ": tensor ", in_quotes(stretch.name), " starts at byte ", stretch.begin,
           stretch.begin < reached ? ", inside another" : ", after a gap", "; expected ", reached);
    }
    reached = stretch.end;
  }
  if (reached > available) {
    fail(name, ": is truncated: its tensors take ", reached, " bytes, but only ", available,
         " are there");
  }
  if (reached < available) {
    fail(name, ": has ", available - reached, " bytes after its last tensor");
  }
}

/// Bytes that already lie so are borrowed. Wider types may be misaligned in a mapped file.
Array row_major_on_host(const View& view) {
  if (view.device.is_cuda() || !is_byte(view.dtype) || view.shape.elements() == 0 ||
      view.strides != row_major_strides(view.shape)) {
    return Array::copy_of(view);
  }
  Array borrowed;
  static_cast<View&>(borrowed) = view;
  return borrowed;
}

}  // namespace

Tensor Tensor::of(const View& array) {
  return {.type = std::string(std::ranges::find(types, array.dtype, &Type::dtype)->name),
          .extents = {array.shape.begin(), array.shape.end()},
          .size = array.shape.elements() * size_of(array.dtype),
          .fetch = [array] { return row_major_on_host(array); }};
}

Tensor Tensor::of(const Array& array) {
  Tensor tensor = of(View(array));
  tensor.fetch = [array] { return array.device.is_cuda() ? Array::copy_of(array) : array; };
  return tensor;
}

std::optional<DType> Tensor::dtype() const { return type_named(type)->dtype; }

Shape Tensor::shape() const {
  Shape shape;
  for (const int64_t extent : extents) shape.push_back(extent);
  return shape;
}

Array Tensor::read() const {
  if (type == "I16") return widened<int16_t>(fetch(), shape());
  if (type == "U16") return widened<uint16_t>(fetch(), shape());
  if (type == "U32") return widened<uint32_t>(fetch(), shape());
  const std::optional<DType> known = dtype();
  if (!known) {
    fail("its type is ", type, "; expected booleans, integers or floats of 16 to 64 bits");
  }
  Array array = fetch();
  static_cast<View&>(array) = View(array.data, *known, shape());
  return array;
}

Safetensors open_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string text = read_header(*file);
  const int64_t start = length_bytes + std::ssize(text);
  const Json header = Json::parse(file->name() + ": header", text);
  Safetensors contents;
  std::vector<Stretch> stretches;
  for (const std::string& name : header.keys()) {
    if (name == metadata_key) continue;
    auto [tensor, begin] = parse_tensor(header[name]);
    stretches.push_back({begin, begin + tensor.size, name});
    tensor.fetch = [file, start, begin = begin, size = tensor.size] {
      Array bytes(DType::uint8, {size});
      file->read(start + begin, bytes.bytes());
      return bytes;
    };
    contents.tensors.emplace(name, std::move(tensor));
  }
  check_coverage(file->name(), std::move(stretches), file->size() - start);
  if (const auto metadata = header.find(std::string(metadata_key))) {
    for (const std::string& key : metadata->keys()) {
      contents.metadata[key] = (*metadata)[key].text();
    }
  }
  return contents;
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  // With the widest types first, every tensor is aligned and there are no gaps.
  std::vector<const std::pair<const std::string, Tensor>*> order;
  order.reserve(contents.tensors.size());
  for (const auto& named : contents.tensors) order.push_back(&named);
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto* named) { return type_named(named->second.type)->bits; });
  nlohmann::json header = nlohmann::json::object();
  if (!contents.metadata.empty()) header[metadata_key] = contents.metadata;
  int64_t offset = 0;
  for (const auto* named : order) {
    const Tensor& tensor = named->second;
    header[named->first] = {{"dtype", tensor.type},
                            {"shape", tensor.extents},
                            {"data_offsets", {offset, offset + tensor.size}}};
    offset += tensor.size;
  }
  std::string text = dumped(header);
  text.resize(round_up(text.size(), length_bytes), ' ');
  const int64_t length = std::ssize(text);
  if (length > max_header_bytes) {
    fail(path.string(), ": would need a header of ", length, " bytes; the limit of safetensors is ",
         max_header_bytes);
  }
  write_file(path, [&](const Sink& sink) {
    sink(std::as_bytes(std::span(&length, 1)));
    sink(std::as_bytes(std::span(text)));
    for (const auto* named : order) sink(named->second.fetch().bytes());
  });
}

}  // namespace sievelet::formats
