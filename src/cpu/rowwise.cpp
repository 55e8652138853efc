// The row kernels on the CPU. A thread keeps a row in a float32 buffer, and each step is a vector
// loop over it. A row that is too long for that is computed anew for each statistic.
#include "plan/rowwise.hpp"

#include <algorithm>

#include "cpu/floats.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rowwise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The floats in the buffer, and in each run that goes through all the elementwise steps at once.
constexpr int segment = 32768;
constexpr int run = max_rotation;
/// A sum is this many chains, so its order is the same on every target.
constexpr int chains = 64;

using Chains = float[chains];

using Floats = hn::CappedTag<float, 16>;
constexpr int lanes = static_cast<int>(hn::MaxLanes(Floats()));

/// A rotation does the butterflies within this many floats in registers.
constexpr int rotated_at_once = std::min(chains, 8 * lanes);

/// The stages of a Hadamard transform from `Distance` up to the block, or to all the vectors.
template <int Distance>
HWY_INLINE void butterflies(hn::Vec<Floats> (&vectors)[rotated_at_once / lanes], int block) {
  if (Distance >= block) return;
  const Floats floats;
  if constexpr (Distance < lanes) {
    const hn::RebindToSigned<Floats> integers;
    const auto lane = hn::Iota(integers, 0);
    const auto bit = hn::Set(integers, Distance);
    const auto partners = hn::IndicesFromVec(floats, hn::Xor(lane, bit));
    const auto signs = hn::IfThenElse(hn::RebindMask(floats, hn::TestBit(lane, bit)),
                                      hn::Set(floats, -1), hn::Set(floats, 1));
    for (auto& own : vectors) {
      own = hn::MulAdd(own, signs, hn::TableLookupLanes(own, partners));
    }
  } else {
    for (int i = 0; i < rotated_at_once / lanes; ++i) {
      if ((i & Distance / lanes) != 0) continue;
      auto& high = vectors[i + Distance / lanes];
      const auto sum = hn::Add(vectors[i], high);
      high = hn::Sub(vectors[i], high);
      vectors[i] = sum;
    }
  }
  if constexpr (2 * Distance < rotated_at_once) butterflies<2 * Distance>(vectors, block);
}

/// Rotates `count` floats, and the rest of their last chains.
void rotate(float* values, int count, int block) {
  const Floats floats;
  const auto factor = hn::Set(floats, hadamard_factor(block));
  for (float* first = values; first < values + count; first += rotated_at_once) {
    hn::Vec<Floats> vectors[rotated_at_once / lanes];
    for (int i = 0; i < rotated_at_once; i += lanes) {
      vectors[i / lanes] = hn::Mul(hn::Load(floats, first + i), factor);
    }
    butterflies<1>(vectors, block);
    for (int i = 0; i < rotated_at_once; i += lanes) {
      hn::Store(vectors[i / lanes], floats, first + i);
    }
  }
  for (int distance = rotated_at_once; distance < block; distance *= 2) {
    for (int pair = 0; pair < count / 2; pair += lanes) {
      float* first = values + pair + (pair & -distance);
      const auto low = hn::Load(floats, first);
      const auto high = hn::Load(floats, first + distance);
      hn::Store(hn::Add(low, high), floats, first);
      hn::Store(hn::Sub(low, high), floats, first + distance);
    }
  }
}

HWY_NOINLINE void round_run(DType dtype, float* values, int count) {
  if (dtype == DType::float16) {
    for (int i = 0; i < count; ++i) values[i] = rounded_to(DType::float16, values[i]);
  } else if (dtype == DType::bfloat16) {
    for (int i = 0; i < count; ++i) values[i] = rounded_to(DType::bfloat16, values[i]);
  }
}

class RowKernel {
 public:
  RowKernel(const RowwiseJob& job, RowIndex index, float* buffer)
      : job_(job),
        index_(index),
        buffer_(buffer),
        is_resident_(job.columns <= segment),
        scale_(job.is_dynamic ? 1 : job.scales.number_or(index, job.static_scale)),
        zero_point_(job.zero_points.number_or(index, job.static_zero_point)) {}

  void compute() {
    if (job_.norm == Norm::layer) mean_ = average([](float h) { return h; });
    if (job_.norm != Norm::none) {
      const float variance = average([mean = mean_](float h) { return (h - mean) * (h - mean); });
      inverse_deviation_ = 1 / std::sqrt(variance + job_.eps);
    }
    if (job_.is_dynamic) find_scale();
    writes_ = true;
    sweep(Stage::result, [this](const Run& part) { store(part); });
  }

 private:
  /// What the buffer holds: h, or the rotated y.
  enum class Stage : uint8_t { nothing, input, result };

  struct Run {
    float* values;
    int64_t first;
    int count;
  };

  /// Calls `visit` with each run of the row at that stage.
  template <class Visit>
  void sweep(Stage stage, const Visit& visit) {
    for (int64_t first = 0; first < job_.columns; first += run) {
      const Run part{buffer_ + (is_resident_ ? first : 0), first,
                     static_cast<int>(std::min<int64_t>(run, job_.columns - first))};
      if (held_ == Stage::nothing) load(part);
      if (held_ != Stage::result && stage == Stage::result) transform(part);
      visit(part);
    }
    if (is_resident_) held_ = stage;
  }

  HWY_NOINLINE void read(const RowArray& array, const Run& part, float* to) const {
    read_floats(array.data, array.dtype, array.start(index_) + part.first * array.column_stride,
                array.column_stride, part.count, to);
  }

  HWY_NOINLINE void write(const RowArray& array, const Run& part) const {
    if (!array || !writes_) return;
    write_floats(array.data, array.dtype, array.start(index_) + part.first * array.column_stride,
                 array.column_stride, part.count, part.values);
  }

  template <class Combine>
  void combine_with(const RowArray& array, const Run& part, Combine combine) const {
    if (!array) return;
    const auto [values, first, count] = part;
    HWY_ALIGN float converted[run];
    const float* operands = converted;
    if (array.dtype == DType::float32 && array.column_stride == 1) {
      operands = static_cast<const float*>(array.data) + array.start(index_) + first;
    } else {
      read(array, part, converted);
    }
    for (int i = 0; i < count; ++i) values[i] = combine(values[i], operands[i]);
  }

  HWY_NOINLINE void load(const Run& part) const {
    const auto [values, first, count] = part;
    read(job_.x, part, values);
    // Some loops run on to the end of their vectors.
    std::fill(values + count, values + round_up(count, chains), 0.0F);
    if (is_byte(job_.x.dtype)) {
      const float scale = scale_;
      const float zero_point = zero_point_;
      for (int i = 0; i < count; ++i) values[i] = (values[i] - zero_point) * scale;
    }
    if (!job_.residual) return;
    combine_with(job_.residual, part, [](float x, float residual) { return x + residual; });
    round_run(job_.sum_dtype(), values, count);
    write(job_.sum, part);
  }

  HWY_NOINLINE void transform(const Run& part) const {
    const auto [values, first, count] = part;
    const auto times = [](float y, float factor) { return y * factor; };
    const auto plus = [](float y, float term) { return y + term; };
    if (job_.norm != Norm::none) {
      const float mean = mean_;
      const float factor = inverse_deviation_;
      for (int i = 0; i < count; ++i) values[i] = (values[i] - mean) * factor;
      combine_with(job_.weight, part, times);
      combine_with(job_.bias, part, plus);
      combine_with(job_.scale, part, [](float y, float scale) { return fused(y, scale, y); });
      combine_with(job_.shift, part, plus);
    } else if (job_.activation != Op::none) {
      for (int i = 0; i < count; i += chains) {
        activate(job_.activation, reinterpret_cast<Chains&>(values[i]));
      }
    }
    combine_with(job_.up, part, times);
    if (job_.values) round_run(job_.result_dtype(), values, count);
    write(job_.out, part);
    if (job_.rotation != 0) rotate(values, count, job_.rotation);
  }

  template <class Term>
  float average(Term term) {
    double totals[chains] = {};
    sweep(Stage::input, [&](const Run& part) {
      Chains sums = {};
      const int whole = part.count / chains * chains;
      for (int first = 0; first < whole; first += chains) {
        for (int i = 0; i < chains; ++i) sums[i] += term(part.values[first + i]);
      }
      for (int i = whole; i < part.count; ++i) sums[i - whole] += term(part.values[i]);
      for (int i = 0; i < chains; ++i) totals[i] += sums[i];
    });
    for (int half = chains / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) totals[i] += totals[i + half];
    }
    return static_cast<float>(totals[0] / job_.columns);
  }

  void find_scale() {
    // Magnitudes order as their bits do, with NaN on top, and integer maxima vectorise.
    int32_t reach = 0;
    sweep(Stage::result, [&](const Run& part) {
      int32_t most = reach;
      for (int i = 0; i < part.count; ++i) {
        most = std::max(most, bits_as<int32_t>(part.values[i]) & INT32_MAX);
      }
      reach = most;
    });
    scale_ = grid_for({0, bits_as<float>(reach)}, DType::int8, true).scale;
    static_cast<float*>(job_.scales.data)[job_.scales.start(index_)] = scale_;
  }

  void store(const Run& part) const {
    const auto [values, first, count] = part;
    const RowArray& to = job_.values;
    if (!is_byte(to.dtype)) return write(to, part);
    const float scale = scale_;
    const float zero_point = zero_point_;
    const float reciprocal = 1 / scale;
    if (!has_safe_reciprocal(scale)) {
      for (int i = 0; i < count; ++i) values[i] = round_to_grid(values[i] / scale) + zero_point;
    } else if (!job_.is_dynamic || to.column_stride != 1) {
      for (int i = 0; i < count; ++i) {
        values[i] = divide_and_round(values[i], scale, reciprocal) + zero_point;
      }
    } else {  // nothing can saturate, so the rounded float's low byte is the result
      uint8_t* __restrict bytes = static_cast<uint8_t*>(to.data) + to.start(index_) + first;
      for (int i = 0; i < count; ++i) {
        bytes[i] =
            uint8_t(bits_as<uint32_t>(exact_quotient(values[i], scale, reciprocal) + rounder));
      }
      return;
    }
    write(to, part);
  }

  const RowwiseJob& job_;
  const RowIndex index_;
  float* const buffer_;
  const bool is_resident_;
  Stage held_ = Stage::nothing;
  /// An output may be an input, so a row that is read again is written only in its last sweep.
  bool writes_ = is_resident_;
  float scale_;
  const float zero_point_;
  float mean_ = 0;
  float inverse_deviation_ = 1;
};

void compute_rows(const RowwiseJob& job, int32_t row, int32_t end) {
  HWY_ALIGN float buffer[segment];
  for (; row < end; ++row) RowKernel(job, job.index_of(row), buffer).compute();
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(compute_rows);

void rowwise(const Context&, const RowwiseJob& job) {
  const int64_t rows = int64_t{job.batch} * job.rows;
  const bool only_quantizes = job.norm == Norm::none && job.activation == Op::none;
  const double instructions = (only_quantizes ? 0.5 : 1.5) + (job.rotation == 0 ? 0 : 1);
  const int threads = threads_for(instructions * static_cast<double>(rows) * job.columns);
  // Up to a cache line of scales, and the rows that go with it.
  const int64_t each = std::clamp<int64_t>(ceil_div(rows, threads), 1, 16);
  parallel_for(ceil_div(rows, each), threads, [&](int64_t task) {
    const auto end = static_cast<int32_t>(std::min(rows, (task + 1) * each));
    HWY_DYNAMIC_DISPATCH(compute_rows)(job, static_cast<int32_t>(task * each), end);
  });
}

}  // namespace sievelet::cpu
#endif
