// Safetensors, and the weights and graphs in it. What loads must also run.
#include "sievelet/store.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "fuzz.hpp"
#include "sievelet/conv.hpp"
#include "sievelet/linear.hpp"
#include "store/archive.hpp"

extern "C" size_t LLVMFuzzerMutate(char* bytes, size_t size, size_t max_size);

namespace sievelet::fuzz {
namespace {

/// Larger runs are skipped: a small graph may rightly ask for any amount of memory.
constexpr int64_t max_elements = 1 << 14;

struct TooLarge {};

std::string in_a_file(std::string_view bytes) {
  static const int file = memfd_create("fuzzed", 0);
  require(
      ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
      "the input can be written");
  return join("/proc/self/fd/", file);
}

Array zeros(DType dtype, const Shape& shape) {
  double elements = 1;
  for (const int64_t extent : shape) elements *= double(std::max<int64_t>(extent, 1));
  if (elements > max_elements * (dtype == DType::uint8 ? 256 : 1)) throw TooLarge();
  Array array(dtype, shape);
  std::ranges::fill(array.bytes(), std::byte{});
  return array;
}

void run_filter(const Weight& weight) {
  const Shape shape = weight.shape();
  const Array x = zeros(DType::float32, {1, shape[1], shape[2] + 1, shape[3]});
  const Array y = zeros(DType::float32, {1, shape[0], 2, 1});
  const Array workspace = zeros(DType::uint8, {int64_t(conv2d_workspace(x, weight))});
  conv2d({.workspace = workspace.bytes()}, x, weight, y);
}

void run(const Weight& weight) {
  if (weight.shape().rank() == 4) return run_filter(weight);
  const DType dtype = is_byte(weight.dtype()) ? DType::float32 : weight.dtype();
  const Array x = zeros(dtype, {2, weight.shape()[1]});
  const Array y = zeros(dtype, {2, weight.shape()[0]});
  const Array workspace = zeros(DType::uint8, {int64_t(linear_workspace(x, weight))});
  linear({.workspace = workspace.bytes()}, x, weight, y);
}

void run(const Graph& graph) {
  std::vector<Array> held;
  std::vector<View> inputs;
  std::vector<View> outputs;
  for (const Graph::Port& port : graph.inputs()) {
    Shape shape;
    for (const auto& axis : port.shape) shape.push_back(axis.extent < 0 ? 6 : axis.extent);
    inputs.push_back(held.emplace_back(zeros(port.dtype, shape)));
  }
  for (const Shape& shape : graph.output_shapes(inputs)) {
    outputs.push_back(held.emplace_back(zeros(graph.outputs()[outputs.size()].dtype, shape)));
  }
  const Array workspace = zeros(DType::uint8, {int64_t(graph.workspace(inputs))});
  graph.run({.workspace = workspace.bytes()}, inputs, outputs);
}

template <class Saved>
void run_if_it_fits(const Saved& saved) {
  try {
    run(saved);
  } catch (const Error&) {     // NOLINT(bugprone-empty-catch): these inputs need not suit it
  } catch (const TooLarge&) {  // NOLINT(bugprone-empty-catch)
  }
}

void load_and_run(const std::string& path) {
  const store::Kind kind = store::ArchiveReader(path).kind();
  if (kind == store::Kind::graph) return run_if_it_fits(load<Graph>(path));
  if (kind == store::Kind::weight) return run_if_it_fits(load<Weight>(path));
  for (const auto& [name, weight] : load<Checkpoint>(path).weights) run_if_it_fits(weight);
}

using Random = std::minstd_rand;

int64_t awkward_number(Random& random) {
  if (random() % 2 == 0) return int64_t(random() % 40) - 2;
  const int64_t near_a_power = int64_t((uint64_t{1} << random() % 64) + random() % 3 - 1);
  return random() % 4 == 0 ? ~near_a_power : near_a_power;
}

/// The run of `letters` at or after a random place.
std::pair<size_t, size_t> some_run(const std::string& text, const char* letters, Random& random) {
  const size_t within = std::min(text.find_first_of(letters, random() % text.size()), text.size());
  const size_t begin = text.find_last_not_of(letters, within) + 1;
  return {begin, std::min(text.find_first_not_of(letters, begin), text.size()) - begin};
}

void mutate_bytes(std::string& bytes, size_t room) {
  const size_t size = bytes.size();
  bytes.resize(size + room);
  if (!bytes.empty()) bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
}

/// Blind changes rarely get past the JSON and its lengths, so most of these keep both intact.
void mutate(std::string& header, std::string& body, Random& random) {
  constexpr const char* word = "abcdefghijklmnopqrstuvwxyz_0123456789BFIU";
  const size_t body_size = body.size();
  switch (random() % 6) {
    case 0: return mutate_bytes(header, 16);
    case 1: mutate_bytes(body, 0); return body.resize(body_size);
    case 2: {
      const int64_t number = awkward_number(random);
      if (body_size >= 8) std::memcpy(&body[random() % (body_size / 8) * 8], &number, 8);
      return;
    }
    case 3: {
      const auto [from, length] = some_run(header, word, random);
      const auto [at, replaced] = some_run(header, word, random);
      header.replace(at, replaced, header.substr(from, length));
      return;
    }
    default: {
      const auto [at, replaced] = some_run(header, "-.0123456789", random);
      header.replace(at, replaced, std::to_string(awkward_number(random)));
    }
  }
}

}  // namespace

void try_file(std::string_view bytes) {
  const std::string path = in_a_file(bytes);
  accepts(path, [&] { load_and_run(path); });
}

}  // namespace sievelet::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(char* bytes, size_t size, size_t max_size,
                                          unsigned seed) {
  sievelet::fuzz::Random random(seed);
  uint64_t length = 0;
  if (size > sizeof length) std::memcpy(&length, bytes, sizeof length);
  if (length == 0 || length > size - sizeof length || random() % 16 == 0) {
    return LLVMFuzzerMutate(bytes, size, max_size);
  }
  std::string header(bytes + sizeof length, length);
  std::string body(bytes + sizeof length + length, bytes + size);
  sievelet::fuzz::mutate(header, body, random);
  length = header.size();
  std::memcpy(bytes, &length, sizeof length);
  return sizeof length + (header + body).copy(bytes + sizeof length, max_size - sizeof length);
}
