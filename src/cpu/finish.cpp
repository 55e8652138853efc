// The epilogue on the CPU: a program over a tile's rows, while its sums are still in the cache.
#include <algorithm>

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

/// Columns that an instruction is interpreted for at once, and that a row is taken in.
constexpr int run_width = 64;
constexpr int most_columns = 1024;
constexpr int most_rows = 32;  // of one opening
using Run = float[run_width];

/// Adding this changes no value, nor the sign of a zero.
constexpr float nothing = -0.0F;

enum class Start : uint8_t { bits, biased, scaled };

/// Rows of floats, evenly spaced.
template <class Float>
struct Rows {
  Float* first = nullptr;
  int64_t stride = 0;

  Float* operator[](int row) const { return first + row * stride; }
};

/// The head of some rows, and the ReLU and the addition that most often follow it.
struct Opening {
  int rows;
  int columns;
  const float* row_scales;
  const float* row_biases;
  const float* scales;
  const float* biases;
  Rows<const float> sums;
  Rows<const float> addends;
  Rows<float> to;  ///< may be where the sums or the addends are
};

template <Start start, bool rectifies, bool adds>
void open(const Opening& opening) {
  const int columns = opening.columns;
  const float* scales = opening.scales;
  const float* biases = opening.biases;
  for (int row = 0; row < opening.rows; ++row) {
    const float row_scale = opening.row_scales[row];
    const float row_bias = opening.row_biases[row];
    const float* sums = opening.sums[row];
    const float* addends = opening.addends[row];
    float* to = opening.to[row];
#pragma omp simd
    for (int i = 0; i < columns; ++i) {
      float value = sums[i];
      if constexpr (start == Start::biased) value = value + biases[i] + row_bias;
      if constexpr (start == Start::scaled) {
        value = scaled(value, row_scale, scales[i], biases[i]) + row_bias;
      }
      if constexpr (rectifies) value = larger(value, 0);
      if constexpr (adds) value += addends[i];
      to[i] = value;
    }
  }
}

using Opener = void (*)(const Opening&);

template <Start start>
Opener opener_for(bool rectifies, bool adds) {
  if (rectifies) return adds ? open<start, true, true> : open<start, true, false>;
  return adds ? open<start, false, true> : open<start, false, false>;
}

Opener opener_for(const Head& head, bool rectifies, bool adds) {
  if (head.scales) return opener_for<Start::scaled>(rectifies, adds);
  const bool has_bias = head.rows.bias.data != nullptr || head.columns.bias.data != nullptr;
  return has_bias ? opener_for<Start::biased>(rectifies, adds)
                  : opener_for<Start::bits>(rectifies, adds);
}

bool is_float_run(const Source& source) {
  return source.data != nullptr && source.dtype == DType::float32 && source.column_stride == 1;
}

/// Some columns, in each row of a tile. Arrays of float32 are read and written in place.
class Finisher {
 public:
  Finisher(const Program& program, const SumTile& tile, int32_t column)
      : program_(program),
        tile_(tile),
        column_(column),
        count_(std::min(most_columns, tile.column + tile.columns - column)),
        rest_(program.instructions),
        end_(rest_ + program.instruction_count) {
    const bool rectifies = rest_ < end_ && rest_->op == Op::relu;
    if (rectifies) ++rest_;
    if (rest_ < end_ && rest_->op == Op::add && is_plain_load(*rest_)) {
      addend_ = &program.sources[rest_++->source];
    }
    if (program.gated) prepare(gate_pass, false, false);
    prepare(value_pass, rectifies, addend_ != nullptr);
    if (rest_ == end_) return;
    // The last run is interpreted whole.
    const int padding = round_up(count_, run_width) - count_;
    for (float* row : {values_, gates_}) std::fill_n(row + count_, padding, 0.0F);
    for (float* run : {operands_, loaded_}) std::fill_n(run, run_width, 0.0F);
  }

  void run() {
    const Source& out = program_.out;
    const bool ends_in_place = rest_ == end_ && is_float_run(out);
    const int step = ends_in_place && has_even_rows() ? most_rows : 1;
    for (int32_t done = 0; done < tile_.rows; done += step) {
      const int32_t row = tile_.row + done;
      const int64_t offset = program_.offset(out, row, column_);
      if (ends_in_place) {
        open_rows(value_pass, row, std::min(step, tile_.rows - done),
                  {static_cast<float*>(out.data) + offset, out.row_stride});
        continue;
      }
      if (program_.gated) open_rows(gate_pass, row, 1, {gates_});
      open_rows(value_pass, row, 1, {values_});
      if (rest_ < end_) interpret(row);
      write_floats(out.data, out.dtype, offset, out.column_stride, count_, values_);
    }
  }

 private:
  /// What a head has along the columns.
  struct Columns {
    Opener open;
    const float* scales;
    const float* biases;
    alignas(64) float scale_room[most_columns];
    alignas(64) float bias_room[most_columns];
    alignas(64) uint32_t zero_points[most_columns];
    alignas(64) uint32_t sums[most_columns];
  };

  [[nodiscard]] bool is_plain_load(const Instruction& instruction) const {
    return instruction.load == Load::set && !is_byte(program_.sources[instruction.source].dtype);
  }

  HWY_NOINLINE void read(const Source& source, int32_t row, int first, int count, float* to) const {
    if (source.data == nullptr) return std::fill(to, to + count, source.constant);
    read_floats(source.data, source.dtype, program_.offset(source, row, column_ + first),
                source.column_stride, count, to);
  }

  /// The columns where they lie, or else in `room`.
  HWY_INLINE const float* columns_of(const Source& source, int32_t row, float* room) const {
    if (is_float_run(source)) {
      return static_cast<const float*>(source.data) + program_.offset(source, row, column_);
    }
    read(source, row, 0, count_, room);
    return room;
  }

  template <class T>
  [[nodiscard]] HWY_INLINE T read_one(const Source& source, int32_t row, T otherwise) const {
    if (source.data == nullptr) return otherwise;
    return load_as<T>(source.data, source.dtype, program_.offset(source, row, 0));
  }

  [[nodiscard]] int32_t read_integer(const Source& source, int32_t row) const {
    return read_one(source, row, static_cast<int32_t>(source.constant));
  }

  void read_integers(const Source& source, uint32_t* to) const {
    if (source.data == nullptr) return std::fill(to, to + count_, int32_t(source.constant));
    const int64_t first = program_.offset(source, tile_.row, column_);
    const auto read_all = [&](DType dtype, int64_t stride) HWY_ATTR {
      for (int i = 0, count = count_; i < count; ++i) {
        to[i] = load_as<int32_t>(source.data, dtype, first + i * stride);
      }
    };
    if (source.dtype == DType::int32 && source.column_stride == 1) return read_all(DType::int32, 1);
    read_all(source.dtype, source.column_stride);
  }

  void prepare(Pass pass, bool rectifies, bool adds) {
    const Head& head = program_.heads[pass];
    Columns& columns = columns_[pass];
    columns.open = opener_for(head, rectifies, adds);
    columns.scales = columns.scale_room;
    columns.biases = columns.bias_room;
    if (head.scales) columns.scales = columns_of(head.columns.scale, tile_.row, columns.scale_room);
    if (head.scales || head.columns.bias.data != nullptr) {
      columns.biases = columns_of(head.columns.bias, tile_.row, columns.bias_room);
    } else if (head.rows.bias.data != nullptr) {
      std::fill_n(columns.bias_room, count_, nothing);
    }
    if (!head.corrects_rows && !head.corrects_columns) return;
    read_integers(head.corrects_rows ? head.columns.sum : Source{}, columns.sums);
    read_integers(head.corrects_columns ? head.columns.zero_point : Source{}, columns.zero_points);
  }

  /// A row's sums less the zero points' part: where they lie, or else in `sum_room_`.
  HWY_INLINE const float* sums_of(Pass pass, int32_t row) {
    const int count = count_;
    const float* sums = sum_room_;
    const int64_t offset = (row - tile_.row) * tile_.row_stride +
                           (column_ - tile_.column) * tile_.column_stride +
                           (pass == gate_pass ? tile_.gate_offset : 0);
    if (tile_.sums == nullptr) {
      std::fill_n(sum_room_, count, 0.0F);
    } else if (tile_.column_stride == 1) {
      sums = static_cast<const float*>(tile_.sums) + offset;
    } else {
      read_run<DType::float32>(tile_.sums, offset, tile_.column_stride, count, sum_room_);
    }
    const Head& head = program_.heads[pass];
    if (!head.corrects_rows && !head.corrects_columns) return sums;
    const Columns& columns = columns_[pass];
    const uint32_t zero_point = read_integer(head.rows.zero_point, row);
    const uint32_t sum = read_integer(head.rows.sum, row);
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      sum_room_[i] = bits_as<float>(bits_as<uint32_t>(sums[i]) - zero_point * columns.sums[i] -
                                    sum * columns.zero_points[i]);
    }
    return sum_room_;
  }

  /// Whether the opening finds all of its rows in place, at fixed strides.
  [[nodiscard]] bool has_even_rows() const {
    const Head& head = program_.heads[value_pass];
    return tile_.sums != nullptr && tile_.column_stride == 1 && !head.corrects_rows &&
           !head.corrects_columns && program_.out.carries == 0 &&
           (addend_ == nullptr || (is_float_run(*addend_) && addend_->carries == 0));
  }

  /// More than one at once only if it `has_even_rows`.
  HWY_INLINE void open_rows(Pass pass, int32_t row, int rows, Rows<float> to) {
    const Terms& terms = program_.heads[pass].rows;
    float scales[most_rows];
    float biases[most_rows];
    for (int i = 0; i < rows; ++i) {
      scales[i] = read_one(terms.scale, row + i, terms.scale.constant);
      biases[i] = read_one(terms.bias, row + i, nothing);
    }
    // A gated program starts by multiplying, so it has no addend, and `gates_` is free otherwise.
    Rows<const float> addends;
    if (addend_ != nullptr) addends = {columns_of(*addend_, row, gates_), addend_->row_stride};
    const Columns& columns = columns_[pass];
    columns.open({rows,
                  count_,
                  scales,
                  biases,
                  columns.scales,
                  columns.biases,
                  {sums_of(pass, row), tile_.row_stride},
                  addends,
                  to});
  }

  HWY_NOINLINE void interpret(int32_t row) {
    for (int first = 0; first < count_; first += run_width) {
      Run& values = *reinterpret_cast<Run*>(values_ + first);
      if (program_.gated) {
        std::copy_n(gates_ + first, run_width, operands_);
        activate(program_.gate_activation, operands_);
      }
      for (const Instruction* next = rest_; next < end_; ++next) {
        const Instruction instruction = *next;
        if (instruction.load != Load::none) load_operands(instruction, row, first);
        execute(program_, instruction, values, operands_);
      }
    }
  }

  void load_operands(const Instruction instruction, int32_t row, int first) {
    const Source& source = program_.sources[instruction.source];
    const int count = std::min(run_width, count_ - first);
    if (is_plain_load(instruction)) return read(source, row, first, count, operands_);
    read(source, row, first, count, loaded_);
    for (int i = 0; i < run_width; ++i) {
      operands_[i] = combine(instruction, operands_[i], loaded_[i]);
    }
  }

  Columns columns_[2];
  alignas(64) float sum_room_[most_columns];
  alignas(64) float values_[most_columns];
  alignas(64) float gates_[most_columns];
  alignas(64) Run operands_;
  alignas(64) Run loaded_;
  const Program& program_;
  const SumTile& tile_;
  const int32_t column_;
  const int count_;
  const Instruction* rest_;  ///< those that the opening leaves
  const Instruction* const end_;
  const Source* addend_ = nullptr;
};

void finish_tile(const Program& program, const SumTile& tile) {
  for (int64_t done = 0; done < tile.columns; done += most_columns) {
    Finisher(program, tile, static_cast<int32_t>(tile.column + done)).run();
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
