// Choosing and launching a form of the fast row kernel.
#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

#include "cuda/common/launch.hpp"
#include "cuda/rowwise/resident_row.cuh"
#include "cuda/rowwise/resident_rows.hpp"
#include "device/facts.hpp"

namespace sievelet::cuda {
namespace {

/// As many threads as have the registers that they need, in a block and on an SM.
constexpr int most_threads(DType x, int fragments, bool normalizes) {
  if (x == DType::float32 && fragments > 1) return fragments > 2 ? 0 : normalizes ? 640 : 768;
  if (fragments < 3) return normalizes ? 768 : 1024;
  return normalizes ? 512 : 768;
}

/// Rows that take at most a warp share a block of this many threads.
constexpr int shared_block_threads = 128;

template <DType X, int Fragments, bool Normalizes>
__global__ void __launch_bounds__(most_threads(X, Fragments, Normalizes), 1)
    resident_rows_kernel(const __grid_constant__ ResidentArguments job) {
  ResidentRow<X, Fragments, Normalizes>(job).run();
}

bool has_short_strides(const RowArray& array) {
  const int64_t longest = std::max(
      {std::abs(array.batch_stride), std::abs(array.row_stride), std::abs(array.column_stride)});
  return longest * size_of(array.dtype) <= INT32_MAX;
}

/// Whether the array is left out, or its pieces are contiguous and aligned.
bool has_whole_pieces(const RowArray& array) {
  const int64_t size = size_of(array.dtype);
  const int64_t addresses =
      reinterpret_cast<std::intptr_t>(array.data) | (array.batch_stride | array.row_stride) * size;
  return !array || (array.column_stride == 1 && has_short_strides(array) &&
                    addresses % std::min<int64_t>(16, piece * size) == 0);
}

/// Whether `values` is feature-major, as sparse kernels read it, in aligned runs of tokens.
bool transposes(const RowwiseJob& job) {
  const RowArray& to = job.values;
  const int64_t size = size_of(to.dtype);
  const int64_t addresses =
      reinterpret_cast<std::intptr_t>(to.data) | (to.batch_stride | to.column_stride) * size;
  const bool copies = is_half(to.dtype) && to.dtype == job.x.dtype && job.rotation == 0;
  return to && (to.row_stride == 1 || job.rows == 1) && (is_byte(to.dtype) || copies) &&
         addresses % 16 == 0 && has_short_strides(to);
}

/// Whether the job needs code that only the form with one fragment has.
bool is_rare(const RowwiseJob& job) {
  const auto has_other_type = [&](const RowArray& array) {
    return array && array.dtype != job.x.dtype;
  };
  return (job.rotation != 0 && job.rotation != row_tile) ||
         ((job.weight || job.bias) && (job.scale || job.shift)) ||
         std::ranges::any_of(std::array{job.weight, job.bias, job.scale, job.shift},
                             has_other_type);
}

bool suits(const RowwiseJob& job) {
  const DType x = job.x.dtype;
  const auto is_like_x = [&](const RowArray& array) {
    return !array || (array.dtype == x && has_whole_pieces(array));
  };
  const auto is_affine_pair = [&](const RowArray& a, const RowArray& b) {
    const DType dtype = (a ? a : b).dtype;
    return (dtype == x || dtype == DType::float32) && (!b || b.dtype == dtype) &&
           has_whole_pieces(a) && has_whole_pieces(b);
  };
  return !is_byte(x) && job.columns > 0 && job.columns <= 1 << 16 && job.columns % piece == 0 &&
         std::ranges::all_of(std::array{job.x, job.residual, job.up, job.sum, job.out},
                             is_like_x) &&
         is_affine_pair(job.weight, job.bias) && is_affine_pair(job.scale, job.shift) &&
         (!job.values || (is_byte(job.values.dtype) && has_whole_pieces(job.values)) ||
          transposes(job)) &&
         has_short_strides(job.scales) && job.rows <= 1 << 29;
}

/// What a block takes of an SM's shared memory beside its rows.
constexpr int reserved_shared_bytes = 3072;

struct RowShape {
  int fragments = 0;  ///< none where the row is too wide
  int threads = 0;    ///< to a row
  int groups = 0;     ///< rows that a block has at a time
  int tile_rows = 0;  ///< of a block that transposes

  [[nodiscard]] int block_threads() const { return groups * threads; }

  [[nodiscard]] int staged_bytes(const RowwiseJob& job) const {
    const int inputs = job.residual || job.up ? 2 : 1;
    return inputs * block_threads() * fragments * fragment_size * size_of(job.x.dtype);
  }

  [[nodiscard]] static int tile_pitch(const RowwiseJob& job) {
    return round_up(job.columns * size_of(job.values.dtype), 16);
  }

  [[nodiscard]] int shared_bytes(const RowwiseJob& job) const {
    return staged_bytes(job) +
           (tile_rows == 0 ? 0 : tile_rows * tile_pitch(job) + second_run_shift);
  }

  [[nodiscard]] bool fits(const RowwiseJob& job, const DeviceFacts& device) const {
    return block_threads() <= most_threads(job.x.dtype, fragments, job.norm != Norm::none) &&
           shared_bytes(job) + reserved_shared_bytes <= device.shared_bytes;
  }
};

/// One that may not fit.
RowShape shape_with(int fragments, const RowwiseJob& job, const DeviceFacts& device) {
  const int needed = 4 * ceil_div(job.columns, fragments * row_tile);
  const int threads = needed < 32 ? int(std::bit_ceil(unsigned(needed))) : round_up(needed, 32);
  if (!transposes(job)) {
    return {fragments, threads, threads <= 32 ? shared_block_threads / threads : 1};
  }
  // Whole sectors of tokens are written fastest, unless that leaves many SMs without a block.
  const int run = 16 / size_of(job.values.dtype);
  const bool has_enough = int64_t{job.batch} * ceil_div(job.rows, 2 * run) > device.sms / 2;
  RowShape shape{fragments, threads, 1, 2 * run};
  if (!has_enough || !shape.fits(job, device)) shape.tile_rows = run;
  const int needed_groups = std::max<int>(std::bit_ceil<unsigned>(job.rows), 32 / threads);
  shape.groups = std::min(shape.tile_rows, needed_groups);
  while (shape.groups > 1 && !shape.fits(job, device)) shape.groups /= 2;
  return shape;
}

/// With few rows, the fewest fragments are done soonest. Beyond that, or where few blocks take them
/// all to transpose them, the best shape is the one that issues the fewest instructions.
RowShape choose_shape(const RowwiseJob& job, const DeviceFacts& device) {
  constexpr int busy_threads = 512;   // on an SM: with fewer, its schedulers mostly wait
  constexpr double fixed_work = 0.7;  // a thread's addresses and reductions, in fragments
  RowShape best;
  double least_work = 0;
  for (int fragments = 1; fragments <= (is_rare(job) ? 1 : most_fragments); ++fragments) {
    if (fragments > 1 && job.columns % (fragments * row_tile) != 0) continue;
    const RowShape shape = shape_with(fragments, job, device);
    if (!shape.fits(job, device)) continue;
    const int64_t threads = int64_t{job.batch} * job.rows * shape.threads;
    if (shape.tile_rows == 0 && threads <= device.sms * busy_threads) return shape;
    const double work = shape.threads * (fragments + fixed_work);
    if (best.fragments == 0 || work < least_work) best = shape, least_work = work;
  }
  return best;
}

/// For each entry of the batch. A job that fits the L2 gets as many blocks as run at once, which
/// spreads their setup over several rows. Memory serves the SMs unevenly, so a larger job is done
/// sooner if the hardware deals out its rows.
int blocks_for(const RowwiseJob& job, RowShape shape, const DeviceFacts& device) {
  if (shape.tile_rows != 0) return ceil_div(job.rows, shape.tile_rows);
  const int most = ceil_div(job.rows, shape.groups);
  int64_t bytes = 0;
  for (const RowArray& array : {job.x, job.residual, job.up, job.sum, job.out, job.values}) {
    if (array) bytes += int64_t{job.batch} * job.rows * job.columns * size_of(array.dtype);
  }
  if (bytes > device.l2_bytes) return most;
  const int threads = most_threads(job.x.dtype, shape.fragments, job.norm != Norm::none);
  const int per_sm =
      std::min(threads / shape.block_threads(),
               device.shared_bytes / (shape.shared_bytes(job) + reserved_shared_bytes));
  return std::clamp(device.sms * per_sm / job.batch, 1, most);
}

/// The rows that the kernel before wrote last are the likeliest to be in the L2 still.
RowArray reversed(RowArray array, const RowwiseJob& job) {
  if (!array || transposes(job)) return array;
  const int64_t last = array.start({job.batch - 1, job.rows - 1});
  array.data = static_cast<std::byte*>(array.data) + last * size_of(array.dtype);
  array.batch_stride = -array.batch_stride;
  array.row_stride = -array.row_stride;
  return array;
}

ResidentArguments arguments_for(const RowwiseJob& job, RowShape shape, int blocks) {
  const auto pointer = [&](const RowArray& given) {
    const RowArray array = reversed(given, job);
    const int size = size_of(array.dtype);
    return RowPointer{static_cast<uint8_t*>(array.data), int32_t(array.row_stride * size),
                      int32_t(array.batch_stride * size)};
  };
  const auto terms = static_cast<float>(job.columns * RowGroup::repeats(shape.threads));
  const int value_size = size_of(job.values.dtype);
  const bool is_unsigned = job.values.dtype == DType::uint8;
  ResidentArguments arguments{
      .by_blocks = Divider(blocks),
      .by_threads = Divider(shape.threads),
      .blocks = blocks,
      .block_rows = shape.tile_rows == 0 ? shape.groups : shape.tile_rows,
      .step = shape.tile_rows == 0 ? blocks * shape.groups : shape.groups,
      .threads = shape.threads,
      .rows = job.rows,
      .columns = job.columns,
      .rotation = job.rotation,
      .x = pointer(job.x),
      .second = pointer(job.residual ? job.residual : job.up),
      .sum = pointer(job.sum),
      .out = pointer(job.out),
      .values = pointer(job.values),
      .scales = pointer(job.scales),
      .activation = job.activation,
      .subtracts_mean = job.norm == Norm::layer,
      .transposed_size = uint8_t(shape.tile_rows == 0 ? 0 : value_size),
      .is_dynamic = job.is_dynamic,
      .has_zero_point = is_unsigned || job.zero_points || job.static_zero_point != 0,
      .is_unsigned = is_unsigned,
      .adds_one = !job.weight,
      .eps = job.eps,
      .terms = terms,
      .per_term = 1 / terms,
      .static_scale = job.static_scale,
      .tile_start = shape.staged_bytes(job),
      .tile_pitch = RowShape::tile_pitch(job),
      .feature_bytes = int32_t(job.values.column_stride * value_size),
      .static_zero_point = job.static_zero_point,
      .zero_points = reversed(job.zero_points, job)};
  int affines = 0;
  for (const auto& [times, offsets] :
       {std::tie(job.weight, job.bias), std::tie(job.scale, job.shift)}) {
    if (!times && !offsets) continue;
    arguments.are_float32[affines] = (times ? times : offsets).dtype == DType::float32;
    arguments.affines[affines++] = {pointer(times), pointer(offsets)};
  }
  return arguments;
}

template <DType X, int Fragments = 1>
void launch_rows(const Context& context, const RowwiseJob& job, RowShape shape) {
  if constexpr (Fragments < (is_half(X) ? most_fragments : 2)) {
    if (shape.fragments > Fragments) return launch_rows<X, Fragments + 1>(context, job, shape);
  }
  const int blocks = blocks_for(job, shape, facts_of(context.device));
  const Geometry geometry{int64_t{job.batch} * blocks, shape.block_threads(),
                          shape.shared_bytes(job)};
  const ResidentArguments arguments = arguments_for(job, shape, blocks);
  if (job.norm != Norm::none) {
    return launch<resident_rows_kernel<X, Fragments, true>>(context, geometry, arguments);
  }
  launch<resident_rows_kernel<X, Fragments, false>>(context, geometry, arguments);
}

}  // namespace

bool try_resident_rows(const Context& context, const RowwiseJob& job) {
  const RowShape shape = suits(job) ? choose_shape(job, facts_of(context.device)) : RowShape{};
  if (shape.fragments == 0) return false;
  switch (job.x.dtype) {
    case DType::float16: launch_rows<DType::float16>(context, job, shape); break;
    case DType::bfloat16: launch_rows<DType::bfloat16>(context, job, shape); break;
    default: launch_rows<DType::float32>(context, job, shape);
  }
  return true;
}

}  // namespace sievelet::cuda
