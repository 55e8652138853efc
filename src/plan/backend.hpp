// What the operators ask of a back end, beside the products of plan/kernels.hpp. The CPU's does the
// work at once; the GPU's only launches it, on the current device.
#pragma once

#include "core/grid.hpp"
#include "core/program.hpp"
#include "plan/launchers.hpp"
#include "plan/passes.hpp"
#include "plan/softmax.hpp"
#include "sievelet/context.hpp"

namespace sievelet {

struct NmsJob;
struct NmsPlan;
struct RowwiseJob;
struct Selections;

struct Backend {
  /// Runs a program over the whole result, starting from the partial sums if there are any.
  void (*elementwise)(const Context&, const Program&, const Partials&);
  void (*transpose)(const Context&, const Transposition&);
  void (*quantize_tokens)(const Context&, const TokenQuantization&);
  void (*sum_rows)(const Context&, const Activations&, int32_t* sums);
  /// `ranges` has room for `range_parts` of each group.
  void (*find_grids)(const Context&, const GridSearch&, Range* ranges);
  void (*suppress)(const Context&, const NmsJob&, const NmsPlan&, std::byte* scratch);
  void (*list_selections)(const Context&, const Selections&);
  void (*softmax)(const Context&, const Softmax&);
  /// Only a GPU has this. The CPU loses nothing by `find_grids` and a program.
  void (*quantize_columns)(const Context&, const TokenQuantization&) = nullptr;
  void (*rowwise)(const Context&, const RowwiseJob&) = nullptr;
};

namespace cpu {
const Backend& backend();
/// The processor's model, the vector instructions in use, and the number of threads.
std::string describe();
/// Leaves out the instructions beyond AVX2, for benchmarks.
void limit_to_avx2(bool limits);
}  // namespace cpu

namespace cuda {
const Backend& backend();
}  // namespace cuda

}  // namespace sievelet
