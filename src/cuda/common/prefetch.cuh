// Bringing an epilogue's operands into the L2 while the products are still running.
#pragma once

#include "core/program.hpp"
#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// A rectangle of the result.
struct Patch {
  int row;
  int rows;
  int column;
  int columns;
};

SIEVELET_DEVICE void prefetch_rows(const Program& program, const Source& source, Patch patch) {
  const int size = size_of(source.dtype);
#pragma unroll 1
  for (int row = lane_index(); row < patch.rows; row += 32) {
    const char* start = static_cast<const char*>(source.data) +
                        program.offset(source, patch.row + row, patch.column) * size;
#pragma unroll 1
    for (int along = 0; along < patch.columns * size; along += 64) prefetch_sector(start + along);
  }
}

/// Has a warp ask the L2 for what finishing a patch will read, while its sums are being made.
SIEVELET_DEVICE void prefetch_operands(const Program& program, Patch patch) {
  const int rows = min(patch.rows, program.rows - patch.row);
  const int columns = min(patch.columns, program.columns - patch.column);
  if (rows <= 0 || columns <= 0) return;
  const auto address = [&](const Source& source, int row, int column) {
    return static_cast<const char*>(source.data) +
           program.offset(source, patch.row + row, patch.column + column) * size_of(source.dtype);
  };
  // The terms of the heads are vectors, so a few lanes along the diagonal cover each.
  const auto prefetch_vector = [&](const Source& source) {
    if (source.data == nullptr) return;
    prefetch_sector(address(source, lane_index() * rows / 32, lane_index() * columns / 32));
  };
#pragma unroll 1
  for (int side = program.gated ? 0 : 2; side < 4; ++side) {
    const Terms& terms =
        side % 2 == 0 ? program.heads[side / 2].rows : program.heads[side / 2].columns;
    prefetch_vector(terms.scale);
    prefetch_vector(terms.zero_point);
    prefetch_vector(terms.sum);
    prefetch_vector(terms.bias);
  }
#pragma unroll 1
  for (int i = 0; i < program.source_count; ++i) {
    const Source& source = program.sources[i];
    if (!source.aligned || source.row_stride == 0) {
      prefetch_vector(source);
      continue;
    }
    prefetch_rows(program, source, {patch.row, rows, patch.column, columns});
  }
}

}  // namespace sievelet::cuda
