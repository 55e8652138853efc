// Pooling on the CPU, and the sums of a convolution's windows.
#include <algorithm>
#include <limits>

#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "cpu/windows.hpp"

namespace sievelet::cpu {
namespace {

/// Channels that a task keeps on its stack.
constexpr int width = 256;

/// Calls `body` with each run of a few of `count` things, which take `work` each.
template <class Body>
void for_each_index(int64_t count, double work, const Body& body) {
  const auto each = static_cast<int64_t>(std::max(1.0, 4096 / std::max(work, 1.0)));
  parallel_for(ceil_div(count, each), threads_for(static_cast<double>(count) * work),
               [&](int64_t task) {
                 for (int64_t i = task * each; i < std::min(count, (task + 1) * each); ++i) body(i);
               });
}

void sum_windows(const Context&, const Convolution& conv, int32_t, int32_t* sums) {
  const int64_t depth = conv.order.depth();
  const uint8_t flip = conv.x.dtype == DType::int8 ? 0x80 : 0;
  for_each_index(conv.pixels(), static_cast<double>(depth) / 8, [&](int64_t pixel) {
    uint8_t scratch[4 * width];
    uint32_t sum = 0;
    for (int64_t first = 0; first < depth; first += sizeof scratch) {
      const auto count = static_cast<int>(std::min<int64_t>(sizeof scratch, depth - first));
      const uint8_t* bytes = read_window(conv, static_cast<int32_t>(pixel), first, count, scratch);
      for (int i = 0; i < count; ++i) sum += static_cast<uint8_t>(bytes[i] ^ flip);
    }
    sums[pixel] = static_cast<int32_t>(sum - flip * depth);
  });
}

/// Calls `visit` with the offset of each pixel of a window that lies within the image.
template <class Visit>
void for_each_tap(const MaxPool& job, int32_t image, int32_t row, int32_t column, Visit visit) {
  for (int32_t r = 0; r < job.down.size; ++r) {
    if (!job.down.holds(job.down.at(row, r))) continue;
    for (int32_t s = 0; s < job.across.size; ++s) {
      const int32_t along = job.across.at(column, s);
      if (job.across.holds(along)) visit(job.x.offset(image, job.down.at(row, r), along));
    }
  }
}

/// Some channels of one pixel of the result.
struct PoolRun {
  int32_t image;
  int32_t row;
  int32_t column;
  int32_t first;
  int32_t count;
};

void pool_bytes(const MaxPool& job, const PoolRun& run) {
  const uint8_t flip = job.x.dtype == DType::int8 ? 0x80 : 0;
  const int count = run.count;
  uint8_t best[width] = {};
  for_each_tap(job, run.image, run.row, run.column, [&](int64_t offset) {
    const int64_t stride = job.x.channel_stride;
    const uint8_t* from = static_cast<uint8_t*>(job.x.data) + offset + run.first * stride;
    const auto scan = [&](auto step) {
      for (int i = 0; i < count; ++i) best[i] = std::max<uint8_t>(best[i], from[i * step] ^ flip);
    };
    stride == 1 ? scan(std::integral_constant<int64_t, 1>()) : scan(stride);
  });
  const int64_t stride = job.y.channel_stride;
  uint8_t* to = static_cast<uint8_t*>(job.y.data) + job.y.offset(run.image, run.row, run.column);
  for (int i = 0; i < count; ++i) to[(run.first + i) * stride] = best[i] ^ flip;
}

void pool_floats(const MaxPool& job, const PoolRun& run) {
  float best[width];
  float values[width];
  std::fill_n(best, run.count, -infinity);
  for_each_tap(job, run.image, run.row, run.column, [&](int64_t offset) {
    const int64_t stride = job.x.channel_stride;
    read_floats(job.x.data, job.x.dtype, offset + run.first * stride, stride, run.count, values);
    for (int i = 0; i < run.count; ++i) best[i] = larger(best[i], values[i]);
  });
  const int64_t start = job.y.offset(run.image, run.row, run.column);
  for (int i = 0; i < run.count; ++i) {
    store_as(job.y.data, job.y.dtype, start + (run.first + i) * job.y.channel_stride, best[i]);
  }
}

void max_pool(const Context&, const MaxPool& job) {
  const auto pool = is_byte(job.x.dtype) ? pool_bytes : pool_floats;
  const double work = 1.0 * job.across.output * job.down.size * job.across.size *
                      (job.x.channels * size_of(job.x.dtype) / 16.0 + 4);
  for_each_index(int64_t{job.x.batch} * job.down.output, work, [&](int64_t line) {
    PoolRun run{.image = static_cast<int32_t>(line / job.down.output),
                .row = static_cast<int32_t>(line % job.down.output),
                .column = 0,
                .first = 0,
                .count = 0};
    for (; run.column < job.across.output; ++run.column) {
      for (run.first = 0; run.first < job.x.channels; run.first += width) {
        run.count = std::min(width, job.x.channels - run.first);
        pool(job, run);
      }
    }
  });
}

void average_pool(const Context&, const AveragePool& job) {
  const Images& x = job.x;
  const int64_t runs = ceil_div(x.channels, width);
  const double work = 1.0 * job.height * job.width * std::min(x.channels, width) / 2;
  for_each_index(x.batch * runs, work, [&](int64_t task) {
    const auto image = static_cast<int32_t>(task / runs);
    const auto first = static_cast<int32_t>(task % runs * width);
    const int count = std::min(width, x.channels - first);
    double sums[width] = {};
    float values[width];
    for (int32_t row = 0; row < job.height; ++row) {
      for (int32_t column = 0; column < job.width; ++column) {
        read_floats(x.data, x.dtype, x.offset(image, row, column) + first * x.channel_stride,
                    x.channel_stride, count, values);
        for (int i = 0; i < count; ++i) sums[i] += values[i];
      }
    }
    for (int i = 0; i < count; ++i) job.publish(image, first + i, static_cast<float>(sums[i]));
  });
}

}  // namespace

const ImageBackend& image_backend() {
  static constexpr ImageBackend host = {convolve, sum_windows, max_pool, average_pool};
  return host;
}

}  // namespace sievelet::cpu
