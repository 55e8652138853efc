// The epilogue on the CPU: a program over runs of a row, while its sums are still in the cache.
#include <algorithm>
#include <cstring>

#include "cpu/floats.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/finish.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

constexpr int width = 64;
using Run = float[width];

/// One run of columns, in each row of a tile.
class Finisher {
 public:
  Finisher(const Program& program, const SumTile& tile, int32_t column)
      : program_(program),
        tile_(tile),
        column_(column),
        count_(std::min(width, tile.column + tile.columns - column)) {
    if (program.gated) read_terms(gate_pass);
    read_terms(value_pass);
  }

  void finish_row(int32_t row) {
    if (program_.gated) {
      read_sums(gate_pass, row, operands_);
      activate(program_.gate_activation, operands_);
    }
    read_sums(value_pass, row, values_);
    for (int at = 0; at < program_.instruction_count; ++at) {
      const Instruction instruction = program_.instructions[at];
      if (instruction.load != Load::none) load_operands(instruction, row);
      execute(program_, instruction, values_, operands_);
    }
    const Source& out = program_.out;
    write_floats(out.data, out.dtype, program_.offset(out, row, column_), out.column_stride, count_,
                 values_);
  }

 private:
  /// What a head has along the columns.
  struct ColumnTerms {
    alignas(64) Run scale = {};
    alignas(64) Run bias = {};
    alignas(64) uint32_t zero_point[width] = {};
    alignas(64) uint32_t sum[width] = {};
  };

  void read(const Source& source, int32_t row, Run& to) const {
    if (source.data == nullptr) return std::fill(to, to + width, source.constant);
    read_floats(source.data, source.dtype, program_.offset(source, row, column_),
                source.column_stride, count_, to);
  }

  template <class T>
  [[nodiscard]] T read_one(const Source& source, int32_t row, int32_t column = 0) const {
    if (source.data == nullptr) return static_cast<T>(source.constant);
    return load_as<T>(source.data, source.dtype, program_.offset(source, row, column));
  }

  void read_terms(Pass pass) {
    const Head& head = program_.heads[pass];
    ColumnTerms& terms = terms_[pass];
    if (head.scales) read(head.columns.scale, tile_.row, terms.scale);
    read(head.columns.bias, tile_.row, terms.bias);
    for (int i = 0; i < count_ && head.corrects_rows; ++i) {
      terms.sum[i] = read_one<int32_t>(head.columns.sum, tile_.row, column_ + i);
    }
    for (int i = 0; i < count_ && head.corrects_columns; ++i) {
      terms.zero_point[i] = read_one<int32_t>(head.columns.zero_point, tile_.row, column_ + i);
    }
  }

  void read_sums(Pass pass, int32_t row, Run& __restrict values) const {
    const Head& head = program_.heads[pass];
    const ColumnTerms& terms = terms_[pass];
    if (tile_.sums == nullptr) {
      std::fill(values, values + width, 0.0F);
    } else {
      const int64_t offset = (row - tile_.row) * tile_.row_stride +
                             (column_ - tile_.column) * tile_.column_stride +
                             (pass == gate_pass ? tile_.gate_offset : 0);
      const auto* from = static_cast<const char*>(tile_.sums) + offset * sizeof(float);
      if (tile_.column_stride == 1 && count_ == width) {
        std::memcpy(values, from, sizeof(Run));
      } else {
        for (int i = 0; i < count_; ++i) {
          std::memcpy(values + i, from + i * tile_.column_stride * sizeof(float), sizeof(float));
        }
      }
    }
    if (head.corrects_rows || head.corrects_columns) {
      const uint32_t zero_point = read_one<int32_t>(head.rows.zero_point, row);
      const uint32_t sum = read_one<int32_t>(head.rows.sum, row);
      for (int i = 0; i < width; ++i) {
        values[i] = bits_as<float>(bits_as<uint32_t>(values[i]) - zero_point * terms.sum[i] -
                                   sum * terms.zero_point[i]);
      }
    }
    if (head.scales) {
      const auto scale = read_one<float>(head.rows.scale, row);
      for (int i = 0; i < width; ++i) {
        values[i] = scaled(values[i], scale, terms.scale[i], terms.bias[i]);
      }
    } else if (head.columns.bias.data != nullptr) {
      for (int i = 0; i < width; ++i) values[i] += terms.bias[i];
    }
    if (head.rows.bias.data != nullptr) {
      const auto bias = read_one<float>(head.rows.bias, row);
      for (float& value : values) value += bias;
    }
  }

  void load_operands(const Instruction instruction, int32_t row) {
    const Source& source = program_.sources[instruction.source];
    if (instruction.load == Load::set && !is_byte(source.dtype))
      return read(source, row, operands_);
    read(source, row, loaded_);
    for (int i = 0; i < width; ++i) operands_[i] = combine(instruction, operands_[i], loaded_[i]);
  }

  ColumnTerms terms_[2];
  alignas(64) Run values_ = {};
  alignas(64) Run operands_ = {};
  alignas(64) Run loaded_ = {};
  const Program& program_;
  const SumTile& tile_;
  const int32_t column_;
  const int count_;
};

void finish_tile(const Program& program, const SumTile& tile) {
  for (int32_t column = tile.column; column < tile.column + tile.columns; column += width) {
    Finisher finisher(program, tile, column);
    for (int32_t row = tile.row; row < tile.row + tile.rows; ++row) finisher.finish_row(row);
  }
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(finish_tile);

void finish(const Program& program, const SumTile& tile) {
  HWY_DYNAMIC_DISPATCH(finish_tile)(program, tile);
}

void elementwise(const Context&, const Program& program, const Partials& partials) {
  // Rows of different matrices may have different column terms, and their sums need not be evenly
  // spaced, so with a product's sums a tile is one row.
  const int32_t rows = partials.splits > 0 ? 1 : 16;
  constexpr int32_t columns = 1024;
  const int64_t across = ceil_div(program.columns, columns);
  const int64_t tiles = across * ceil_div(program.rows, rows);
  const int64_t each = ceil_div(16'384, rows * std::min(columns, program.columns));
  const int threads = threads_for(static_cast<double>(program.rows) * program.columns);
  parallel_for(ceil_div(tiles, each), threads, [&](int64_t task) {
    for (int64_t index = task * each; index < std::min(tiles, (task + 1) * each); ++index) {
      SumTile tile{.row = static_cast<int32_t>(index / across * rows),
                   .column = static_cast<int32_t>(index % across * columns),
                   .column_stride = partials.sums.column_stride,
                   .gate_offset = partials.gate_offset};
      tile.rows = std::min(rows, program.rows - tile.row);
      tile.columns = std::min(columns, program.columns - tile.column);
      if (partials.splits > 0) {
        tile.sums = static_cast<const float*>(partials.sums.data) +
                    program.offset(partials.sums, tile.row, tile.column);
      }
      finish(program, tile);
    }
  });
}

}  // namespace sievelet::cpu
#endif
