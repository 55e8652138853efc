// The launchers behind the GPU's `Backend`.
#pragma once

#include "plan/backend.hpp"

namespace sievelet::cuda {

void elementwise(const Context& context, const Program& program, const Partials& partials);
void transpose(const Context& context, const Transposition& job);
void quantize_tokens(const Context& context, const TokenQuantization& job);
void quantize_columns(const Context& context, const TokenQuantization& job);
void sum_rows(const Context& context, const Activations& x, int32_t* sums);
void find_grids(const Context& context, const GridSearch& search, Range* ranges);
void softmax(const Context& context, const Softmax& job);
void rowwise(const Context& context, const RowwiseJob& job);

void suppress(const Context& context, const NmsJob& job, const NmsPlan& plan, std::byte* scratch);
void list_selections(const Context& context, const Selections& selections);

}  // namespace sievelet::cuda
