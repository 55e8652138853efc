// The launchers behind the GPU's `Backend`, with one for each product `Kernel`.
#pragma once

#include "plan/backend.hpp"

namespace sievelet::cuda {

void dense_sm80(const Context& context, const Product& product, const Program& program);
void dense_persistent(const Context& context, const Product& product, const Program& program);
void dense_cluster(const Context& context, const Product& product, const Program& program);
void bands_sm80(const Context& context, const Product& product, const Program& program);
void bands_sm90(const Context& context, const Product& product, const Program& program);
void bands_direct(const Context& context, const Product& product, const Program& program);
void bands_small(const Context& context, const Product& product, const Program& program);
void gather_sm90(const Context& context, const Product& product, const Program& program);
void csr(const Context& context, const Product& product, const Program& program);
void csr_balanced(const Context& context, const Product& product, const Program& program);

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
