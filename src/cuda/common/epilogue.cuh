// The one epilogue of every kernel: from a thread's sums to stored results.
//
// A kernel hands over a few rows of one piece at a time. Each instruction is applied to all of
// them, so that the cost of interpreting the program is shared. Irregular programs and ragged
// edges go through the same code a row at a time, which keeps their addressing out of the way.
#pragma once

#include "cuda/gemm/epilogue/head.cuh"

namespace sievelet::cuda {

/// Where a thread's pieces lie in the result.
struct Place {
  int row;
  int row_step;
  int end_row;  ///< rows from here on are outside the result, or in another matrix of a batch
  int column;
  int split = 0;  ///< partial sums of later splits are stored below the first's
};

/// Whole pieces in several rows, for a regular program: an address is one multiplication.
template <int Rows>
struct RegularPieces {
  static constexpr int rows = Rows;
  const Program& program;
  Place place;

  /// Rows past the end read the last one.
  template <int Size>
  [[nodiscard]] SIEVELET_DEVICE char* address(const Source& source, int r, int column) const {
    const int row = min(place.row + r * place.row_step, place.end_row - 1);
    return static_cast<char*>(source.data) + int64_t{column} * Size +
           int64_t{row} * (int(source.row_stride) * Size);
  }

  template <int Size>
  SIEVELET_DEVICE void fetch_piece(const Source& source, int r, float* bytes) const {
    fetch_aligned<Size>(address<Size>(source, r, place.column), 0, bytes);
  }

  template <class T, DType From>
  [[nodiscard]] SIEVELET_DEVICE T load_one(const Source& source, int r) const {
    return load_as<T>(in_global(address<size_of(From)>(source, r, 0)), From, 0);
  }

  template <int Size>
  SIEVELET_DEVICE void put_piece(int r, const float* bytes) const {
    const int row = place.row + r * place.row_step;
    const int64_t offset = int64_t{place.split * program.rows + row} * int(program.out.row_stride);
    if (row < place.end_row) put_aligned<Size>(program.out.data, offset + place.column, bytes);
  }
};

/// One piece of any program.
struct AnyPiece {
  static constexpr int rows = 1;
  const Program& program;
  Place place;

  [[nodiscard]] SIEVELET_DEVICE int count() const {
    return min(piece, program.columns - place.column);
  }

  template <int Size>
  SIEVELET_DEVICE void fetch_piece(const Source& source, int, float* bytes) const {
    fetch<Size>(source, program.offset(source, place.row, place.column), count(), bytes);
  }

  template <class T, DType From>
  [[nodiscard]] SIEVELET_DEVICE T load_one(const Source& source, int) const {
    return load_as<T>(in_global(source.data), From, program.offset(source, place.row, 0));
  }

  template <int Size>
  SIEVELET_DEVICE void put_piece(int, const float* bytes) const {
    const Source& out = program.out;
    const int64_t offset =
        program.offset(out, place.split * program.rows + place.row, place.column);
    if (out.aligned && count() == piece) return put_aligned<Size>(out.data, offset, bytes);
    put_strided<Size>(out.data, offset, out.column_stride, count(), bytes);
  }
};

template <class Pieces>
class Finisher {
  static constexpr int rows = Pieces::rows;
  static constexpr int count = rows * piece;
  static constexpr bool regular = !std::is_same_v<Pieces, AnyPiece>;

 public:
  SIEVELET_DEVICE explicit Finisher(const Pieces& pieces)
      : program_(pieces.program), pieces_(pieces) {}

  template <bool Gates, class Take>
  SIEVELET_DEVICE void run(Take take) {
    if (regular && rows == 1 && program_.only_stores) {  // small kernels feel every jump
      take(value_pass, values_);
      return store();
    }
    if (Gates && program_.gated) {
      take(gate_pass, values_);
      run_head(program_.heads[gate_pass]);
      activate(program_.gate_activation, values_);
#pragma unroll
      for (int i = 0; i < count; ++i) operands_[i] = values_[i];
    } else if (regular && program_.fetches_early) {
      fetch_rows(program_.sources[0], operands_);
    }
    take(value_pass, values_);
    run_head(program_.heads[value_pass]);
    Instruction next = program_.instructions[0];
#pragma unroll 1
    for (int at = 1; at <= program_.instruction_count; ++at) {
      const Instruction instruction = next;
      next = program_.instructions[at];
      if (instruction.load != Load::none) load_operands(instruction);
      execute(program_, instruction, values_, operands_);
    }
    store();
  }

 private:
  template <int Count>
  SIEVELET_DEVICE void fetch_rows(const Source& source, float (&bytes)[Count]) const {
    with_size(source.dtype, [&](auto size) {
#pragma unroll
      for (int r = 0; r < Count / piece; ++r) {
        pieces_.template fetch_piece<decltype(size)::value>(source, r, bytes + r * piece);
      }
    });
  }

  /// The piece of a source that is the same in each row.
  SIEVELET_DEVICE void load_across(const Source& source, Piece& values) const {
    fill(values, source.constant);
    if (source.data == nullptr) return;
    fetch_rows(source, values);
    decode<1>(source.dtype, values);
  }

  /// One value for each row, from a constant or from an array of one of the listed types.
  template <DType... Types, class T>
  SIEVELET_DEVICE void load_down(const Source& source, T (&values)[rows]) const {
#pragma unroll
    for (T& value : values) value = T(source.constant);
    if (source.data == nullptr) return;
    with_dtype<Types...>(source.dtype, [&](auto dtype) {
#pragma unroll
      for (int r = 0; r < rows; ++r) {
        values[r] = pieces_.template load_one<T, decltype(dtype)::value>(source, r);
      }
    });
  }

  /// For `apply_head`: terms straight from global memory.
  struct Reader {
    const Finisher& finisher;
    const Head& head;

    template <Term Which>
    static SIEVELET_DEVICE const Source& source(const Terms& terms) {
      return Which == Term::scale        ? terms.scale
             : Which == Term::zero_point ? terms.zero_point
             : Which == Term::sum        ? terms.sum
                                         : terms.bias;
    }

    template <Term Which>
    SIEVELET_DEVICE void of_rows(TermType<Which> (&values)[rows]) const {
      if constexpr (Which == Term::scale) {
        finisher.load_down<DType::float32>(head.rows.scale, values);
      } else {
        finisher.load_down<DType::int32, DType::int8, DType::uint8>(source<Which>(head.rows),
                                                                    values);
      }
    }

    template <Term Which>
    SIEVELET_DEVICE void of_columns(TermType<Which> (&values)[piece]) const {
      const Source& across = source<Which>(head.columns);
      if constexpr (Which == Term::bias) {
        finisher.load_across(across, values);
      } else if constexpr (Which == Term::scale) {
        fill(values, across.constant);
        if (across.data != nullptr) finisher.pieces_.template fetch_piece<4>(across, 0, values);
      } else {
        Piece loaded;
        if (across.dtype == DType::int32) {
          finisher.pieces_.template fetch_piece<4>(across, 0, loaded);
        } else {
          finisher.load_across(across, loaded);
#pragma unroll
          for (float& each : loaded) each = __int_as_float(int(each));
        }
#pragma unroll
        for (int i = 0; i < piece; ++i) values[i] = __float_as_int(loaded[i]);
      }
    }
  };

  SIEVELET_DEVICE void run_head(const Head& head) {
    const HeadOps ops{head.corrects_rows, head.corrects_columns, head.scales,
                      head.columns.bias.data != nullptr};
    apply_head<PieceLayout<rows>>(ops, Reader{*this, head}, values_);
    if (head.rows.bias.data != nullptr) {
      float biases[rows];
      load_down<DType::float32, DType::float16, DType::bfloat16>(head.rows.bias, biases);
#pragma unroll
      for (int i = 0; i < count; ++i) values_[i] += biases[i / piece];
    }
  }

  SIEVELET_DEVICE void decode_operands(DType dtype, const Instruction& instruction) {
    decode<rows>(dtype, operands_);
    if (!is_byte(dtype)) return;
#pragma unroll
    for (float& operand : operands_) operand = (operand - instruction.a) * instruction.b;
  }

  SIEVELET_DEVICE void load_operands(const Instruction& instruction) {
    const Source& source = program_.sources[instruction.source];
    if constexpr (!regular) {
      Piece loaded;
      load_across(source, loaded);
#pragma unroll
      for (int i = 0; i < piece; ++i) operands_[i] = combine(instruction, operands_[i], loaded[i]);
    } else if (instruction.source == 0 && program_.fetches_early) {
      decode_operands(program_.sources[0].dtype, instruction);
    } else if (source.aligned) {
      fetch_rows(source, operands_);
      decode_operands(source.dtype, instruction);
    } else {
      float column[rows];
      load_down<DType::float32, DType::float16, DType::bfloat16>(source, column);
#pragma unroll
      for (int i = 0; i < count; ++i) operands_[i] = column[i / piece];
    }
  }

  SIEVELET_DEVICE void store() {
    // Sums that stay int32 leave as float32 does: bit for bit.
    with_dtype<DType::float16, DType::bfloat16, DType::int8, DType::uint8, DType::float32>(
        program_.out.dtype, [&](auto dtype) {
          constexpr DType to = decltype(dtype)::value;
#pragma unroll
          for (int r = 0; r < rows; ++r) {
            if constexpr (to != DType::float32) encode<to>(values_ + r * piece);
            pieces_.template put_piece<size_of(to)>(r, values_ + r * piece);
          }
        });
  }

  const Program& program_;
  const Pieces& pieces_;
  float values_[count];
  float operands_[count] = {};  // or they would count as live through the kernel's main loop
};

/// Finishes and stores one piece in each of `Rows` rows. `take(pass, values)` provides the bits of
/// their sums; a thread calls it as often as it needs, or not at all. Only with `Gates` may the
/// program be gated.
template <int Rows, bool Gates = false, class Take>
SIEVELET_DEVICE void finish(const Program& program, Place place, Take take) {
  if (place.column >= program.columns || place.row >= place.end_row) return;
  // Addresses hoisted out of a kernel's loop over its pieces would not fit beside its sums.
  pin(place.row);
  if (program.regular && place.column + piece <= program.columns) {
    return Finisher(RegularPieces<Rows>{program, place}).template run<Gates>(take);
  }
#pragma unroll 1
  for (int r = 0; r < Rows && place.row < place.end_row; ++r, place.row += place.row_step) {
    pin(place.column);
    Finisher(AnyPiece{program, place}).template run<Gates>([&](int pass, Piece& values) {
      float all[Rows * piece];
      take(pass, all);
#pragma unroll
      for (int i = 0; i < Rows * piece; ++i) {
        values[i % piece] = i < piece || i / piece == r ? all[i] : values[i % piece];
      }
    });
  }
}

/// Adds two partial sums, which are floats or the bits of integers.
SIEVELET_DEVICE float add_sums(float a, float b, bool integers) {
  return integers ? __uint_as_float(word(a) + word(b)) : a + b;
}

}  // namespace sievelet::cuda
