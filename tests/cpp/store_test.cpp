// `save` and `load` from C++.
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/errors.hpp"
#include "support.hpp"

namespace sievelet::test {
namespace {

class Store : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path); }

  template <class Saved>
  [[nodiscard]] std::string refusal() const {
    try {
      load<Saved>(path);
    } catch (const Error& error) {
      return error.what();
    }
    return "none";
  }

  const std::filesystem::path path = join(testing::TempDir(), "store", getpid(), ".safetensors");
  const Array values = random_array(DType::int8, {20, 30});
  const Weight weight = pack(Quantized{values, 0.5, 3}, {.vector = 8});
};

TEST_F(Store, ACheckpointSharesWhatWasShared) {
  const Array bias = random_array(DType::float16, {20});
  save(path, {.weights = {{"a", weight}, {"b", weight}}, .arrays = {{"c", bias}, {"d", bias}}});
  for (const Device device : devices()) {
    const auto [weights, arrays] = load<Checkpoint>(path, device);
    EXPECT_EQ(weights.at("a").buffer().data(), weights.at("b").buffer().data());
    EXPECT_EQ(weights.at("a").device(), device);
    EXPECT_EQ(values_of(weights.at("a").to_dense().values), values_of(values));
    EXPECT_EQ(arrays.at("c").data, arrays.at("d").data);
    EXPECT_EQ(arrays.at("c").device, device);
    EXPECT_EQ(values_of(arrays.at("c")), values_of(bias));
  }
}

TEST_F(Store, AnotherKindIsRefused) {
  save(path, weight);
  EXPECT_EQ(values_of(load<Weight>(path).to_dense().values), values_of(values));
  EXPECT_EQ(refusal<Graph>(), path.string() + ": holds a weight; expected a graph");
  EXPECT_EQ(refusal<Checkpoint>(), path.string() + ": holds a weight; expected a checkpoint");
}

TEST_F(Store, NamesThatNoFileCanHoldAreRefused) {
  EXPECT_THROW(save(path, {.weights = {{"a", weight}}, .arrays = {{"a", values}}}), Error);
  EXPECT_THROW(save(path, Checkpoint{.weights = {{"\xFF", weight}}}), Error);
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace sievelet::test
