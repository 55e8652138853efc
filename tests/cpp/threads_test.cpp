// Many threads on one `Weight` and one `Graph`, each call with a team of its own. The preset
// `sanitize-threads` runs this under TSan.
#include <gtest/gtest.h>

#include <latch>
#include <thread>

#include "support.hpp"

namespace sievelet::test {
namespace {

using Call = std::function<std::vector<double>(int64_t rows)>;

constexpr int64_t most_rows = 96;

/// The threads start together and make the first calls, so that they race for whatever is set up
/// on first use. Each changes its shape from call to call.
void expect_the_same_from_every_thread(const Call& call) {
  constexpr int threads = 4;
  constexpr std::array<int64_t, 3> sizes = {1, 19, most_rows};
  std::array<std::array<std::vector<double>, sizes.size()>, threads> results;
  set_num_threads(3);
  {
    std::latch start(threads);
    std::vector<std::jthread> callers;
    callers.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      callers.emplace_back([&, thread] {
        start.arrive_and_wait();
        for (size_t turn = 0; turn < sizes.size(); ++turn) {
          const size_t size = (thread + turn) % sizes.size();
          results[thread][size] = call(sizes[size]);
        }
      });
    }
  }
  set_num_threads(1);
  for (size_t size = 0; size < sizes.size(); ++size) {
    const std::vector<double> alone = call(sizes[size]);
    for (const auto& result : results) EXPECT_EQ(result[size], alone);
  }
}

TEST(Threads, ShareAWeight) {
  for (const DType dtype : {DType::int8, DType::float32}) {
    for (const int vector : {dense_vector, 1, 16}) {
      const Array weight = random_array(dtype, {192, 256});
      if (vector != dense_vector) thin_out(weight, vector);
      const Weight w = pack(View(weight), {.vector = vector});
      const Array tokens = random_array(DType::float32, {most_rows, 256});
      const ProductOptions options{.epilogue = Epilogue().gelu()};
      expect_the_same_from_every_thread([&](int64_t rows) {
        const View x = tokens.slice(0, 0, rows);
        const Array y(DType::float32, {rows, 192});
        const Array workspace = dirty_workspace(linear_workspace(x, w, options));
        linear({.workspace = workspace.bytes()}, x, w, y, options);
        return values_of(y);
      });
    }
  }
}

TEST(Threads, ShareAGraph) {
  Graph graph;
  const Weight w = pack(Quantized{random_array(DType::int8, {160, 128}), 0.001});
  const Graph::Value y = graph.linear(graph.input("x", {"rows", 128}), w);
  const Graph::Value records = graph.reshape(graph.softmax(y), {4, -1, 5});
  const Graph::Kept kept =
      graph.nms({.boxes = graph.slice(records, 2, 0, 4),
                 .scores = graph.reshape(graph.slice(records, 2, 4, 5), {4, -1})});
  graph.set_outputs({{"kept", kept.indices}});
  const Array tokens = random_array(DType::float32, {most_rows, 128});
  for (const bool fuse : {true, false}) {
    expect_the_same_from_every_thread([&](int64_t rows) {
      const std::array inputs = {tokens.slice(0, 0, rows)};
      const Array indices(DType::int64, graph.output_shapes(inputs)[0]);
      const Array workspace = dirty_workspace(graph.workspace(inputs, fuse));
      graph.run({.workspace = workspace.bytes()}, inputs, std::array<View, 1>{indices}, fuse);
      return values_of(indices);
    });
  }
}

}  // namespace
}  // namespace sievelet::test
