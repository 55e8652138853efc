#include "sievelet/prune.hpp"

#include <cmath>
#include <iomanip>
#include <iostream>

#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "store/archive.hpp"
#include "tensor_files.hpp"

namespace sievelet::cli {
namespace {

/// Zeroes what the pruner lets go, in place, and says what that cost.
std::string thin_out(const View& matrix, double sparsity, const PruneOptions& options) {
  const Pruned pruned = prune(matrix, sparsity, options);
  const uint8_t* keeps = pruned.mask.as<uint8_t>().data();
  double all = 0;
  double removed = 0;
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    for (int64_t column = 0; column < matrix.shape[1]; ++column) {
      const int64_t at = row * matrix.strides[0] + column * matrix.strides[1];
      const auto value = load_as<double>(matrix.data, matrix.dtype, at);
      all += value * value;
      if (*keeps++ != 0) continue;
      removed += value * value;
      store_as(matrix.data, matrix.dtype, at, 0);
    }
  }
  const std::string manner =
      options.pattern == Pattern::two_four ? "as 2:4" : join("in vectors of ", pruned.vector);
  return join(std::fixed, std::setprecision(1), 100 * pruned.sparsity, "% removed ", manner,
              ", relative error ", std::setprecision(3), all > 0 ? std::sqrt(removed / all) : 0);
}

}  // namespace

void PruneCommand::run() const {
  if (!sparsity && !pattern) fail("--sparsity is required, unless --pattern is 2:4");
  const double share = sparsity.value_or(0.5);
  if (!(share >= 0 && share <= 1)) {
    fail("--sparsity is ", share, "; expected a share from 0 to 1, such as 0.75");
  }
  if (pattern && share != 0.5) fail("--sparsity is ", share, "; expected 0.5 with --pattern 2:4");
  if (formats::is_npy(input) != formats::is_npy(output)) {
    fail("--output is ", output, "; expected a ", formats::is_npy(input) ? ".npy" : ".safetensors",
         " file, as the input is");
  }
  formats::check_writable(output);
  formats::Safetensors file = open_tensors(input);
  if (store::is_archive(file)) fail(input, ": is already packed; expected a float checkpoint");
  Selection selection(*this, file.tensors);
  const PruneOptions options{.vector = vector_named(vector),
                             .aligned = !unaligned,
                             .pattern = pattern ? Pattern::two_four : Pattern::column_vectors};
  // Each is pruned as it is written, so that only one is in memory at a time.
  for (auto& [name, tensor] : file.tensors) {
    if (!selection.contains(name)) continue;
    tensor.fetch = [&, name = name, whole = tensor] {
      Array values = whole.read();
      selection.process(name, values,
                        [&](const View& matrix) { return thin_out(matrix, share, options); });
      return values;
    };
  }
  if (formats::is_npy(output)) {
    formats::write_npy(output, file.tensors.begin()->second.read());
  } else {
    formats::write_safetensors(output, file);
  }
  std::cerr << "pruned " << selection.size() << " of " << file.tensors.size() << " tensors into "
            << output << '\n';
}

}  // namespace sievelet::cli
