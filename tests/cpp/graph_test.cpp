// `Graph` from C++, on each device that there is.
#include <gtest/gtest.h>

#include <algorithm>

#include "graph/state.hpp"
#include "support.hpp"

namespace sievelet::test {
namespace {

using graph::Operator;

std::string refusal_of(const std::function<void()>& attempt) {
  try {
    attempt();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

Graph residual_block(const Array& weight, Device device) {
  Graph graph(device);
  const Graph::Value x = graph.input("x", {"tokens", weight.shape[1]}, DType::int8);
  const Graph::Value skip = graph.input("skip", {"rows", weight.shape[0]});
  const Graph::Value y = graph.linear(x, pack(View(weight), {.device = device}));
  graph.set_outputs({{"y", graph.add(graph.activate(graph.mul(y, 2), Activation::relu), skip)}});
  return graph;
}

TEST(Graph, RunsAConvolutionItsPoolsAndANorm) {
  const std::vector<int8_t> taps = {1, 1, 1, 1, -1, -1, -1, -1};
  const Weight w = pack(Quantized{View(taps.data(), DType::int8, {2, 1, 2, 2})});
  Graph graph;
  const auto x = graph.input("x", {"batch", 1, "height", "width"});
  const auto pooled = graph.max_pool2d(graph.conv2d(graph.quantize(x, 1), w), 2, {.stride = 2});
  const auto means = graph.reshape(graph.global_average_pool(pooled), {"batch", 2});
  graph.set_outputs({{"means", means}, {"normed", graph.layer_norm(means, {.eps = 0})}});

  // The windows' sums are 12, 16, 24 and 28.
  const std::vector<float> image = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  const std::vector<View> inputs = {{image.data(), DType::float32, {1, 1, 3, 3}}};
  std::vector<float> results(4);
  const std::vector<View> outputs = {{results.data(), DType::float32, {1, 2}},
                                     {&results[2], DType::float32, {1, 2}}};
  std::vector<std::byte> workspace(graph.workspace(inputs));
  graph.run({.workspace = workspace}, inputs, outputs);
  EXPECT_EQ(results, (std::vector<float>{28, -12, 1, -1}));
}

TEST(Graph, OneWorkspaceServesEverySmallerCall) {
  const Array weight = random_array(DType::int8, {24, 40});
  for (const Device device : devices()) {
    const Graph graph = residual_block(weight, device);
    const Array x = Array::copy_of(random_array(DType::int8, {50, 40}), device);
    const Array skip = Array::copy_of(random_array(DType::float32, {50, 24}), device);
    const View largest[] = {{nullptr, x.dtype, x.shape, device},
                            {nullptr, skip.dtype, skip.shape, device}};
    for (const bool fuse : {true, false}) {
      // It may start anywhere.
      const Array workspace = dirty_workspace(graph.workspace(largest, fuse) + 3, device);
      for (const auto& [tokens, rows] : {std::pair{50, 50}, {1, 50}, {7, 1}, {0, 0}, {33, 33}}) {
        const View inputs[] = {x.slice(0, 0, tokens), skip.slice(0, 0, rows)};
        const Array y(DType::float32, graph.output_shapes(inputs)[0], device);
        graph.run({.device = device, .workspace = workspace.bytes().subspan(3)}, inputs,
                  std::array<View, 1>{y}, fuse);
        const auto sums = product_of(inputs[0], weight);
        const auto added = values_of(inputs[1]);
        std::vector<double> expected(std::max(sums.size(), added.size()));
        for (size_t i = 0; i < expected.size(); ++i) {
          expected[i] = std::max(2 * sums[i % sums.size()], 0.0) + added[i % added.size()];
        }
        EXPECT_EQ(values_of(y), expected);
      }
    }
  }
}

TEST(Graph, ACallThatIsRefusedWritesNothing) {
  const Graph graph = residual_block(random_array(DType::int8, {24, 40}), Device::cpu());
  const Array x = random_array(DType::int8, {5, 40});
  const Array skip = random_array(DType::float32, {5, 24});
  const Array y = random_array(DType::float32, {5, 24});
  const auto before = values_of(y);
  const auto refusal = [&](const std::vector<View>& inputs, const std::vector<View>& outputs) {
    return refusal_of([&] { graph.run({}, inputs, outputs, false); });
  };
  EXPECT_TRUE(refusal({x, skip}, {y}).starts_with("workspace has 0 bytes; this call needs"));
  EXPECT_EQ(refusal({x}, {y}), "there are 1 inputs; expected the graph's 2");
  EXPECT_EQ(refusal({x, skip}, {}), "there are 0 outputs; expected the graph's 1");
  EXPECT_EQ(refusal({x, y}, {y}), "output \"y\": out overlaps an input; expected separate memory");
  EXPECT_EQ(refusal({{nullptr, x.dtype, x.shape}, skip}, {y}),
            "%0 input \"x\": the array has a null pointer; expected memory for [5, 40]");
  EXPECT_EQ(values_of(y), before);
}

TEST(Graph, ValuesStayInTheirGraph) {
  Graph first;
  Graph second;
  const Graph::Value x = first.input("x", {4});
  second.input("x", {4});
  EXPECT_EQ(refusal_of([&] { second.add(x, 1); }),
            "a value belongs to another graph; expected one of this graph");
}

TEST(Graph, PlainNodesAreChecked) {
  Graph graph;
  graph.input("x", {"n", 4});
  const std::pair<graph::Node, std::string> cases[] = {
      {{.op = Operator::add, .inputs = {0}}, "add: there are 1 inputs; expected 2"},
      {{.op = Operator::add, .inputs = {0, 1}}, "add: value 1 does not exist"},
      {{.op = Operator::softmax, .inputs = {graph::none}}, "softmax: value -1 does not exist"},
      {{.op = Operator::linear, .inputs = {0, graph::none}, .weight = 0}, "linear: weight is 0"},
      {{.op = Operator::convert, .inputs = {0}}, "convert: dtype is missing"},
      {{.op = Operator::lookup, .inputs = {0, 0}}, "lookup: table is no constant"},
      {{.op = Operator::nms, .inputs = {0, 0, -2, graph::none}}, "nms: value -2 does not exist"},
  };
  for (const auto& one : cases) {
    const std::string refusal = refusal_of([&] { graph.state().add(one.first); });
    EXPECT_TRUE(refusal.starts_with(one.second)) << refusal;
  }
  EXPECT_EQ(graph.state().definition().nodes().size(), 1);
}

TEST(Graph, AGateIsStoredOnce) {
  for (const Device device : devices()) {
    const Array weights[] = {random_array(DType::uint8, {130, 70}),
                             random_array(DType::uint8, {130, 70})};
    Graph graph(device);
    const Graph::Value x = graph.input("x", {"tokens", 70});
    const auto project = [&](const Array& weight) {
      return graph.linear(x, pack(Quantized{weight, 0.5, 100}, {.device = device}));
    };
    const Graph::Value up = project(weights[0]);
    graph.set_outputs(
        {{"y", graph.mul(up, graph.activate(project(weights[1]), Activation::silu))}});
    const std::vector<Weight>& stored = graph.state().definition().weights();
    EXPECT_EQ(stored[0].buffer().data(), stored[1].buffer().data());
    for (const int half : {0, 1}) {
      EXPECT_EQ(values_of(stored[half].to_dense().values), values_of(weights[half]));
    }
  }
}

TEST(Graph, BoxesAndQuantizing) {
  Graph graph;
  const Graph::Value boxes = graph.input("boxes", {"n", 4});
  const Graph::Value scores = graph.input("scores", {"n"});
  const Graph::Value q = graph.quantize_dynamic(scores, {}, DType::uint8, false);
  const std::vector<int64_t> levels = {2, 1};
  const Graph::Detections found =
      graph.detect({boxes, graph.reshape(graph.dequantize(q), {"n", 1})}, {.levels = levels}, 3);
  graph.set_outputs({{"keep", graph.nms({boxes, scores}).indices},
                     {"found", found.indices},
                     {"scale", graph.scale_of(q)}});
  const float corners[] = {0, 0, 9, 9, 0, 0, 9, 8, 0, 0, 8, 9};
  const float ranks[] = {100, 255, 7};
  const View inputs[] = {{corners, DType::float32, {3, 4}}, {ranks, DType::float32, {3}}};
  const Array keep(DType::int64, {3});
  const Array indices(DType::int64, {3});
  const Array scale(DType::float32, {});
  const Array workspace = dirty_workspace(graph.workspace(inputs));
  graph.run({.workspace = workspace.bytes()}, inputs, std::array<View, 3>{keep, indices, scale});
  EXPECT_EQ(values_of(keep), (std::vector<double>{1, -1, -1}));
  EXPECT_EQ(values_of(indices), (std::vector<double>{1, 2, -1}));
  EXPECT_EQ(values_of(scale), std::vector<double>{1});
}

}  // namespace
}  // namespace sievelet::test
