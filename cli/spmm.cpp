#include <iomanip>
#include <iostream>

#include "bench_utils/arrays.hpp"
#include "bench_utils/inputs.hpp"
#include "bench_utils/program.hpp"
#include "bench_utils/timing.hpp"
#include "commands.hpp"
#include "core/errors.hpp"
#include "formats/error_context.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"

namespace sievelet::cli {

void SpmmCommand::run() const {
  const Device chosen = bench_utils::choose_device(device);
  if (!output.empty()) formats::check_writable(output);
  const Matrix sparse = read_matrix(matrix, widen);
  const Array given = x.empty()
                          ? bench_utils::Inputs().array(DType::float32, {sparse.columns, tokens})
                          : formats::read_npy(x);
  if (given.shape.rank() != 2 || given.shape[0] != sparse.columns) {
    fail(x, ": has shape ", given.shape, "; expected [", sparse.columns,
         ", T] for a matrix of shape ", Shape{sparse.rows, sparse.columns});
  }
  const bool half = dtype == "auto" ? given.dtype == DType::float16 : dtype == "float16";
  const DType type = half ? DType::float16 : DType::float32;
  const Weight w =
      pack(sparse, {.vector = widen > 1 ? widen : auto_vector, .dtype = type, .device = chosen});
  const Array dense =
      with_error_context(x, [&] { return bench_utils::converted(given, type, chosen); });
  const Array y(type, {sparse.rows, given.shape[1]}, chosen);
  const double time =
      bench_utils::time_us(chosen, spmm_workspace(w, dense), 1,
                           [&](const Context& context, int) { spmm(context, w, dense, y); });
  if (!output.empty()) formats::write_npy(output, y);
  const std::string plan = explain_spmm(w, dense);
  std::cout << plan.substr(0, plan.find("  considered")) << "entries: " << sparse.nnz()
            << "\ntime: " << std::fixed << std::setprecision(1) << time
            << " us, with warm caches\n";
}

}  // namespace sievelet::cli
