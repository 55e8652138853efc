// The passes before a product on the CPU: ranges, quantizing, summing and transposing.
#include <algorithm>
#include <cstring>

#include "cpu/floats.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/passes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

constexpr int width = 64;

Range range_of(const void* data, DType dtype, int64_t offset, int64_t stride, int64_t count) {
  // Magnitudes order as their bits do, with NaN on top, and integer maxima vectorise.
  uint32_t above = 0;
  uint32_t below = 0;
  for (int64_t first = 0; first < count; first += 1024) {
    float values[1024];
    const int64_t size = std::min<int64_t>(1024, count - first);
    read_floats(data, dtype, offset + first * stride, stride, size, values);
    for (int64_t i = 0; i < size; ++i) {
      const auto bits = bits_as<uint32_t>(values[i]);
      above = std::max(above, bits >> 31 == 0 ? bits : 0);
      below = std::max(below, bits);
    }
  }
  Range range;
  range.include(bits_as<float>(above));
  range.include(bits_as<float>(below));
  return range;
}

void quantize_token(const TokenQuantization& job, int64_t token) {
  const uint8_t* row = job.from.data + token * job.from.row_bytes;
  const Range range = range_of(row, job.from.dtype, 0, 1, job.from.columns);
  const float scale = grid_for(range, DType::int8, true).scale;
  job.scales[token] = scale;
  float values[width] = {};
  for (int64_t first = 0; first < job.from.columns; first += width) {
    const int64_t count = std::min<int64_t>(width, job.from.columns - first);
    read_floats(row, job.from.dtype, first, 1, count, values);
    if (has_safe_reciprocal(scale)) {
      const float reciprocal = 1 / scale;
      for (float& value : values) value = divide_and_round(value, scale, reciprocal);
    } else {
      for (float& value : values) value = round_to_grid(value / scale);
    }
    write_run<DType::int8>(job.to + token, first * job.row_bytes, job.row_bytes, count, values);
  }
}

int32_t sum_row(const uint8_t* row, DType dtype, int32_t count) {
  const uint8_t flip = dtype == DType::int8 ? 0x80 : 0;
  uint32_t sum = 0;
  for (int32_t i = 0; i < count; ++i) sum += static_cast<uint8_t>(row[i] ^ flip);
  return static_cast<int32_t>(sum - uint32_t{flip} * count);
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(range_of);
HWY_EXPORT(quantize_token);
HWY_EXPORT(sum_row);

namespace {

/// A line's worth, so that threads which write columns do not share lines, if there are enough.
constexpr int64_t rows_per_task = 64;

template <class Body>
void for_each_row(int64_t rows, double elements, const Body& body) {
  const int threads = threads_for(elements / 2);
  const int64_t each = std::clamp<int64_t>(ceil_div(rows, threads), 1, rows_per_task);
  parallel_for(ceil_div(rows, each), threads,
               [&](int64_t task) { body(task * each, std::min(rows, (task + 1) * each)); });
}

double elements_of(const Activations& x) { return static_cast<double>(x.rows) * x.columns; }

template <int Size>
void transpose_rows(const Transposition& job, int64_t matrix, int64_t first, int64_t end) {
  const uint8_t* from = job.from.data + matrix * job.from.matrix_bytes;
  for (int64_t left = 0; left < job.from.columns; left += 64 / Size) {
    const int64_t right = std::min<int64_t>(job.from.columns, left + 64 / Size);
    uint8_t* to = job.to + matrix * job.matrix_bytes;
    for (int64_t row = first; row < end; ++row) {
      for (int64_t column = left; column < right; ++column) {
        std::memcpy(to + column * job.row_bytes + row * Size,
                    from + row * job.from.row_bytes + column * Size, Size);
      }
    }
  }
}

}  // namespace

void transpose(const Context&, const Transposition& job) {
  const int size = size_of(job.from.dtype);
  const auto move = size == 1   ? transpose_rows<1>
                    : size == 2 ? transpose_rows<2>
                                : transpose_rows<4>;
  for (int64_t matrix = 0; matrix < job.from.batch; ++matrix) {
    for_each_row(job.from.rows, elements_of(job.from),
                 [&](int64_t first, int64_t end) { move(job, matrix, first, end); });
  }
}

void quantize_tokens(const Context&, const TokenQuantization& job) {
  for_each_row(job.from.rows, elements_of(job.from), [&](int64_t token, int64_t end) {
    for (; token < end; ++token) HWY_DYNAMIC_DISPATCH(quantize_token)(job, token);
  });
}

void sum_rows(const Context&, const Activations& x, int32_t* sums) {
  for_each_row(x.rows, elements_of(x) / 16, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      sums[row] = HWY_DYNAMIC_DISPATCH(sum_row)(x.data + row * x.row_bytes, x.dtype, x.columns);
    }
  });
}

void find_grids(const Context&, const GridSearch& search, Range*) {
  const Axes& members = search.members;
  const int64_t run = members.rank == 0 ? 1 : members.extents[members.rank - 1];
  const double elements = static_cast<double>(search.groups.count * members.count);
  for_each_row(search.groups.count, elements / 4, [&](int64_t group, int64_t end) {
    for (; group < end; ++group) {
      Range range;
      for (int64_t first = 0; first < members.count; first += run) {
        range.include(HWY_DYNAMIC_DISPATCH(range_of)(
            search.x, search.x_dtype, search.groups.offset(group) + members.offset(first),
            members.inner_stride(), run));
      }
      search.publish(group, range);
    }
  });
}

}  // namespace sievelet::cpu
#endif
