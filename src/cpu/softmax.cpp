// Softmax on the CPU: three sweeps over each row, which by the second is in the cache.

#include <algorithm>

#include "cpu/floats.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/softmax.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

/// Each of these lanes has its own maximum and sum, so the order is the same on every target.
constexpr int width = 32;

/// Part of a row, filled up with -inf, which changes neither the maximum nor the sum.
HWY_NOINLINE void read_part(const Softmax& job, int64_t start, int64_t first, float* values) {
  const int64_t count = std::min<int64_t>(width, job.length - first);
  read_floats(job.x.data, job.dtype, start + first * job.x.stride, job.x.stride, count, values);
  std::fill(values + count, values + width, -infinity);
}

void softmax_row(const Softmax& job, int64_t row) {
  const int64_t start = job.x.starts.offset(row);
  float values[width];
  float maxima[width];
  read_part(job, start, 0, maxima);
  for (int64_t first = width; first < job.length; first += width) {
    read_part(job, start, first, values);
    for (int i = 0; i < width; ++i) maxima[i] = larger(maxima[i], values[i]);
  }
  float largest = -infinity;
  for (const float maximum : maxima) largest = larger(largest, maximum);

  double sums[width] = {};
  for (int64_t first = 0; first < job.length; first += width) {
    read_part(job, start, first, values);
    for (int i = 0; i < width; ++i) sums[i] += softmax_term(values[i], largest);
  }
  double total = 0;
  for (const double sum : sums) total += sum;

  const auto share = static_cast<float>(1 / total);
  const int64_t target = job.y.starts.offset(row);
  for (int64_t first = 0; first < job.length; first += width) {
    read_part(job, start, first, values);
    for (float& value : values) value = softmax_term(value, largest) * share;
    write_floats(job.y.data, job.dtype, target + first * job.y.stride, job.y.stride,
                 std::min<int64_t>(width, job.length - first), values);
  }
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(softmax_row);

void softmax(const Context&, const Softmax& job) {
  const int64_t rows = job.x.starts.count;
  const int64_t rows_per_task = ceil_div(int64_t{4096}, job.length);
  const int threads = threads_for(4.0 * static_cast<double>(rows * job.length));
  parallel_for(ceil_div(rows, rows_per_task), threads, [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) {
      HWY_DYNAMIC_DISPATCH(softmax_row)(job, row);
    }
  });
}

}  // namespace sievelet::cpu
#endif
