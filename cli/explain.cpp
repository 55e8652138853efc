#include <iostream>

#include "bench_utils/inputs.hpp"
#include "bench_utils/program.hpp"
#include "commands.hpp"
#include "core/errors.hpp"
#include "core/numbers.hpp"

namespace sievelet::cli {

void ExplainCommand::run() const {
  constexpr int64_t most_entries = int64_t{1} << 30;
  if (features * depth > most_entries) {
    fail("the weight has ", features * depth, " entries; the limit here is ", most_entries);
  }
  const Device chosen = bench_utils::choose_device(device);
  const DType type = dtype_named(dtype);
  const Array weight = bench_utils::Inputs().array(DType::float32, {features, depth});
  const Array mask = pattern ? prune(weight, 0.5, {.pattern = Pattern::two_four}).mask
                             : prune(weight, sparsity, {.vector = vector}).mask;
  const Array values(type, weight.shape);
  for (int64_t i = 0; i < features * depth; ++i) {
    store_as(values.data, type, i, mask.as<uint8_t>()[i]);
  }
  PackOptions options{.vector = sparsity > 0 ? vector : dense_vector, .device = chosen};
  if (pattern) options.pattern = Pattern::two_four;
  const Weight w = pack(View(values), options);
  const bool token_major = op == "linear";
  const View x(nullptr, type, token_major ? Shape{tokens, depth} : Shape{depth, tokens}, chosen);
  std::cout << (token_major ? explain_linear(x, w) : explain_spmm(w, x));
}

}  // namespace sievelet::cli
