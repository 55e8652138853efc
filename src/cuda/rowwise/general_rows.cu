// The row kernel for any types, strides and width, which reads and writes single elements.
//
// A block has a row. Each warp takes 512 consecutive columns at a time, with neighbouring columns
// in neighbouring lanes. A row that is wider than the block is computed anew for each statistic.
#include <algorithm>

#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/hadamard.cuh"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/resident_rows.hpp"
#include "cuda/rowwise/row_group.cuh"

namespace sievelet::cuda {
namespace {

constexpr int most_threads = 512;

class GeneralRow {
 public:
  SIEVELET_DEVICE explicit GeneralRow(const RowwiseJob& job)
      : job_(job),
        index_(job.index_of(blockIdx.x)),
        scale_(job.is_dynamic ? 1 : job.scales.number_or(index_, job.static_scale)),
        zero_point_(job.zero_points.number_or(index_, job.static_zero_point)) {}

  SIEVELET_DEVICE void compute() {
    RowGroup group(blockDim.x);
    const int span = blockDim.x * fragment_size;
    const bool is_resident = job_.columns <= span;
    bool is_loaded = false;
    bool is_transformed = false;
#pragma unroll 1
    for (int sweep = mean_sweep; sweep <= last_sweep; ++sweep) {
      if (!needs(sweep)) continue;
      // An output may be an input, so a row that is read again is written only in its last sweep.
      writes_ = is_resident || sweep == last_sweep;
      float total = 0;
#pragma unroll 1
      for (int64_t start = 0; start < job_.columns; start += span) {
        first_ = start + threadIdx.x / 32 * 32 * fragment_size + lane_index();
        count_ = static_cast<int>(ceil_div(job_.columns - first_, 32));
        if (!is_loaded) load();
        if (!is_transformed && sweep >= reach_sweep) transform();
        if (sweep == last_sweep) {
          store();
        } else {
          total = fold(sweep, total);
        }
      }
      is_loaded = is_resident;
      is_transformed = is_resident && sweep >= reach_sweep;
      if (sweep < reach_sweep) {
        const float average = group.sum(total) / float(job_.columns);
        if (sweep == mean_sweep) mean_ = average;
        inverse_deviation_ = rsqrtf(average + job_.eps);
      } else if (sweep == reach_sweep) {
        scale_ = Quantizer(group.largest(total)).scale;
        if (threadIdx.x == 0)
          static_cast<float*>(job_.scales.data)[job_.scales.start(index_)] = scale_;
      }
    }
  }

 private:
  /// There is a sweep over the row for each statistic, and then one that stores.
  enum Sweep : uint8_t { mean_sweep, variance_sweep, reach_sweep, last_sweep };

  [[nodiscard]] SIEVELET_DEVICE bool needs(int sweep) const {
    if (sweep == mean_sweep) return job_.norm == Norm::layer;
    if (sweep == variance_sweep) return job_.norm != Norm::none;
    return sweep == last_sweep || job_.is_dynamic;
  }

  /// Calls `body(i, offset)` with each of the thread's elements that lies within the row.
  template <class Body>
  SIEVELET_DEVICE void for_each_element(const RowArray& array, Body body) const {
    int64_t offset = array.start(index_) + first_ * array.column_stride;
#pragma unroll
    for (int i = 0; i < fragment_size; ++i, offset += 32 * array.column_stride) {
      if (i < count_) body(i, offset);
    }
  }

  template <DType... Types>
  SIEVELET_DEVICE void read(const RowArray& array, Fragment& to) const {
#pragma unroll
    for (float& value : to) value = 0;
    with_dtype<Types..., DType::float16, DType::bfloat16, DType::float32>(
        array.dtype, [&](auto dtype) {
          for_each_element(array, [&](int i, int64_t offset) {
            to[i] = load_as(in_global(array.data), decltype(dtype)::value, offset);
          });
        });
  }

  SIEVELET_DEVICE void write(const RowArray& array) const {
    if (!array || !writes_) return;
    with_dtype<DType::float16, DType::bfloat16, DType::float32>(array.dtype, [&](auto dtype) {
      for_each_element(array, [&](int i, int64_t offset) {
        store_as(in_global(array.data), decltype(dtype)::value, offset, values_[i]);
      });
    });
  }

  template <class Function>
  SIEVELET_DEVICE void apply(Function function) {
#pragma unroll
    for (int i = 0; i < fragment_size; ++i) values_[i] = function(values_[i], i);
  }

  SIEVELET_DEVICE void round_to(DType dtype) {
    if (dtype == DType::float16) apply([](float y, int) { return rounded_to(DType::float16, y); });
    if (dtype == DType::bfloat16)
      apply([](float y, int) { return rounded_to(DType::bfloat16, y); });
  }

  SIEVELET_DEVICE void load() {
    read<DType::int8, DType::uint8>(job_.x, values_);
    if (is_byte(job_.x.dtype)) apply([&](float q, int) { return (q - zero_point_) * scale_; });
    if (!job_.residual) return;
    Fragment terms;
    read(job_.residual, terms);
    apply([&](float x, int i) { return x + terms[i]; });
    round_to(job_.sum_dtype());
    write(job_.sum);
  }

  SIEVELET_DEVICE void transform() {
    if (job_.norm != Norm::none)
      apply([&](float h, int) { return (h - mean_) * inverse_deviation_; });
    activate(job_.activation, values_);
#pragma unroll 1
    for (int step = 0; step < 5; ++step) {
      const RowArray& array = step == 0   ? job_.up
                              : step == 1 ? job_.weight
                              : step == 2 ? job_.bias
                              : step == 3 ? job_.scale
                                          : job_.shift;
      if (!array) continue;
      Fragment operands;
      read(array, operands);
      if (step < 2) {
        apply([&](float y, int i) { return y * operands[i]; });
      } else {
        apply([&](float y, int i) { return fused(operands[i], step == 3 ? y : 1, y); });
      }
    }
    round_to(job_.result_dtype());
    write(job_.out);
    const int block = job_.rotation;
    if (block == 0) return;
    multiply_by(values_, hadamard_factor(block));
    lane_butterflies(values_, 1, min(block, 32));
    if (block > 32) register_butterflies<1>(values_);
    if (block > 64) register_butterflies<2>(values_);
    if (block > 128) register_butterflies<4>(values_);
    if (block > 256) register_butterflies<8>(values_);
  }

  [[nodiscard]] SIEVELET_DEVICE float fold(int sweep, float total) const {
    float part = 0;
    const auto include = [&](auto combine) {
#pragma unroll
      for (int i = 0; i < fragment_size; ++i) {
        if (i < count_) part = combine(values_[i]);
      }
    };
    if (sweep == reach_sweep) {
      include([&](float y) { return larger(part, magnitude(y)); });
      return larger(total, part);
    }
    if (sweep == mean_sweep) {
      include([&](float h) { return part + h; });
    } else {
      include([&](float h) { return fused(h - mean_, h - mean_, part); });
    }
    return total + part;
  }

  SIEVELET_DEVICE void store() {
    const RowArray& to = job_.values;
    if (!is_byte(to.dtype)) return write(to);
    const float reciprocal = 1 / scale_;
    if (has_safe_reciprocal(scale_)) {
      apply([&](float y, int) { return divide_and_round(y, scale_, reciprocal); });
    } else {
      apply([&](float y, int) { return round_to_grid(y / scale_); });
    }
    for_each_element(to, [&](int i, int64_t offset) {
      const float step =
          clamped(values_[i] + zero_point_, lowest_of(to.dtype), highest_of(to.dtype));
      store_as(in_global(to.data), DType::uint8, offset, step);
    });
  }

  const RowwiseJob& job_;
  const RowIndex index_;
  float scale_;
  const float zero_point_;
  float mean_ = 0;
  float inverse_deviation_ = 1;
  bool writes_ = false;
  int64_t first_ = 0;  ///< the column of the thread's first value
  int count_ = 0;      ///< its values from this one on lie past the row's end
  Fragment values_ = {};
};

__global__ void __launch_bounds__(most_threads)
    general_rows_kernel(const __grid_constant__ RowwiseJob job) {
  begin_pass();
  GeneralRow(job).compute();
}

}  // namespace

void rowwise(const Context& context, const RowwiseJob& job) {
  if (try_resident_rows(context, job)) return;
  const int warps = std::clamp(ceil_div(job.columns, 32 * fragment_size), 1, most_threads / 32);
  launch<general_rows_kernel>(context, {int64_t{job.batch} * job.rows, 32 * warps}, job);
}

}  // namespace sievelet::cuda
