// The functions behind the CPU's `Backend`. Each picks the best vector instructions at run time.
#pragma once

#include "plan/backend.hpp"

namespace sievelet::cpu {

/// The bits of a rectangle of sums, which lies within one matrix of a batch.
struct SumTile {
  int32_t row = 0;
  int32_t rows = 0;
  int32_t column = 0;
  int32_t columns = 0;
  const void* sums = nullptr;  ///< null for zeros
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  int64_t gate_offset = 0;
};

/// Runs the epilogue on a tile, and stores it.
void finish(const Program& program, const SumTile& tile);

/// Whether the processor has a dot product of bytes for this Highway target, and may use it.
bool has_dot_products(int64_t target);
/// For tests, which reach the kernels without them too.
void allow_dot_products(bool allows);

void elementwise(const Context& context, const Program& program, const Partials& partials);
void transpose(const Context& context, const Transposition& job);
void quantize_tokens(const Context& context, const TokenQuantization& job);
void sum_rows(const Context& context, const Activations& x, int32_t* sums);
void find_grids(const Context& context, const GridSearch& search, Range* ranges);
void softmax(const Context& context, const Softmax& job);
void rowwise(const Context& context, const RowwiseJob& job);

void suppress(const Context& context, const NmsJob& job, const NmsPlan& plan, std::byte* scratch);

}  // namespace sievelet::cpu
