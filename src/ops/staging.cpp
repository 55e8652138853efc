#include "ops/staging.hpp"

#include <bit>
#include <functional>
#include <numeric>

#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"
#include "ops/rowwise.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet {
namespace {

constexpr int row_alignment = 16;
constexpr int line_bytes = 128;

/// `[..., T, K]` as a batch of matrices with contiguous rows, if its strides allow. Rows are
/// tokens, or with `feature_major` features; with `flattens` all tokens form one matrix.
std::optional<Activations> as_matrices(const View& x, bool feature_major, bool flattens) {
  const int token_axis = x.shape.rank() - 2;
  const int first_token_axis = flattens ? 0 : token_axis;
  const auto batch_stride = merged_stride(x, 0, first_token_axis);
  const auto token_stride = merged_stride(x, first_token_axis, token_axis + 1);
  if (!batch_stride || !token_stride) return std::nullopt;
  const auto count = [&](int begin, int end) {
    return std::accumulate(x.shape.begin() + begin, x.shape.begin() + end, int64_t{1},
                           std::multiplies());
  };
  const int64_t batch = count(0, first_token_axis);
  const int64_t tokens = count(first_token_axis, token_axis + 1);
  const int64_t depth = x.shape[-1];
  const int64_t size = size_of(x.dtype);
  Activations matrices{static_cast<const uint8_t*>(x.data),
                       x.dtype,
                       static_cast<int32_t>(batch),
                       static_cast<int32_t>(feature_major ? depth : tokens),
                       static_cast<int32_t>(feature_major ? tokens : depth),
                       (feature_major ? x.strides[-1] : *token_stride) * size,
                       *batch_stride * size};
  if (matrices.columns > 1 && (feature_major ? *token_stride : x.strides[-1]) != 1) {
    return std::nullopt;
  }
  // The stride of an axis of one is anyone's guess.
  if (matrices.rows == 1) matrices.row_bytes = round_up(matrices.columns * size, row_alignment);
  if (matrices.batch == 1) matrices.matrix_bytes = round_up(matrices.row_bytes, row_alignment);
  return matrices;
}

bool is_aligned(const Activations& x) {
  const auto address = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(x.data));
  return (address | x.row_bytes | x.matrix_bytes) % row_alignment == 0 && x.row_bytes > 0 &&
         x.matrix_bytes > 0 && std::max(x.row_bytes, x.matrix_bytes) < int64_t{1} << 40;
}

int64_t float_row_bytes(const View& x) {
  return padded_row_bytes(x.device, x.shape[-1], size_of(x.dtype));
}

}  // namespace

int64_t padded_row_bytes(Device device, int64_t columns, int size) {
  const int64_t bytes = round_up(columns * size, std::max(row_alignment, piece * size));
  if (!device.is_cuda() || bytes == 0) return bytes;
  return round_up(bytes, std::min<int64_t>(line_bytes, std::bit_ceil<uint64_t>(bytes)));
}

Staging::Staging(const View& x, const StagingNeeds& needs, Regions& regions)
    : x_(x),
      needs_(needs),
      quantizes_(needs.integers && !is_byte(x.dtype)),
      route_(choose_route()) {
  const int64_t tokens = leading(x.shape, -1).elements();
  if (route_ != Route::in_place) {
    staged_.dtype = quantizes_ ? DType::int8 : x.dtype;
    const int64_t each = needs.flattens ? tokens : x.shape[-2];
    staged_.batch = static_cast<int32_t>(tokens / each);
    staged_.rows = static_cast<int32_t>(needs.feature_major ? x.shape[-1] : each);
    staged_.columns = static_cast<int32_t>(needs.feature_major ? each : x.shape[-1]);
    staged_.row_bytes = padded_row_bytes(x.device, staged_.columns, size_of(staged_.dtype));
    staged_.matrix_bytes = staged_.rows * staged_.row_bytes;
    copy_ = regions.reserve(staged_.batch, staged_.matrix_bytes);
  }
  if (quantizes_) scales_ = regions.reserve(tokens, sizeof(float));
  if (needs.token_sums) sums_ = regions.reserve(tokens, sizeof(int32_t));
  if (route_ == Route::transpose_then_rowwise) {
    floats_ = regions.reserve(tokens, float_row_bytes(x));
  }
  if (route_ == Route::quantize_strided) {
    range_bytes_ = quantize_dynamic_workspace(x);
    ranges_ = regions.reserve(1, range_bytes_);
  }
}

Staging::Route Staging::choose_route() {
  const bool on_cpu = !x_.device.is_cuda();
  const auto reads_as = [this](bool feature_major, bool flattens) {
    const auto matrices = as_matrices(x_, feature_major, flattens);
    if (matrices) from_ = *matrices;
    return matrices.has_value();
  };
  if (quantizes_) {
    if (!needs_.feature_major && (x_.strides[-1] == 1 || x_.shape[-1] == 1)) return Route::rowwise;
    if (needs_.rotation != 0) {
      return reads_as(true, false) ? Route::transpose_then_rowwise : Route::rowwise;
    }
    const bool one_matrix = needs_.flattens || leading(x_.shape, -2).elements() == 1;
    if (one_matrix && reads_as(false, true) && (on_cpu || is_aligned(from_)))
      return Route::quantize_rows;
    return !on_cpu && reads_as(true, false) ? Route::quantize_columns : Route::quantize_strided;
  }
  if (reads_as(needs_.feature_major, needs_.flattens)) {
    // Kernels read 16 bytes or a piece at a time, and sparse ones count those in 32 bits.
    const bool whole_pieces =
        from_.columns % (is_byte(x_.dtype) ? 16 : piece) == 0 &&
        (!needs_.feature_major || from_.rows * (from_.row_bytes / 16) < UINT32_MAX);
    if (on_cpu || (is_aligned(from_) && whole_pieces && !needs_.copies)) return Route::in_place;
  }
  const bool transposes = reads_as(!needs_.feature_major, needs_.flattens) ||
                          (!needs_.feature_major && reads_as(true, false));
  return transposes ? Route::transpose : Route::copy;
}

bool Staging::is_needless(const View& x, const StagingNeeds& needs) {
  Regions regions;
  return Staging(x, needs, regions).route_ == Route::in_place;
}

int Staging::alignment_in_place(const View& x, const StagingNeeds& needs) {
  Regions regions;
  const Staging staging(x, needs, regions);
  if (staging.route_ != Route::in_place) return 0;
  const Activations& from = staging.from_;
  const auto starts =
      reinterpret_cast<std::uintptr_t>(from.data) | from.row_bytes | from.matrix_bytes;
  return 1 << std::countr_zero(starts | line_bytes);
}

size_t Staging::most_bytes(const View& x, const StagingNeeds& needs) {
  const bool quantizes = needs.integers && !is_byte(x.dtype);
  const int64_t tokens = leading(x.shape, -1).elements();
  Regions regions;
  if (tokens > 0 && !quantizes && !needs.feature_major && x.shape[-1] % row_alignment == 0 &&
      x.shape[-1] > 0) {
    // What can be read in place still can with fewer tokens.
    if (Staging(x, needs, regions).route_ == Route::in_place) return regions.bytes();
    regions = {};
  }
  const int size = quantizes ? 1 : size_of(x.dtype);
  if (needs.feature_major) {
    const int64_t apart =
        leading(x.shape, -2).elements() * padded_row_bytes(x.device, x.shape[-2], size);
    regions.reserve(x.shape[-1], std::max(apart, padded_row_bytes(x.device, tokens, size)));
  } else {
    regions.reserve(tokens, padded_row_bytes(x.device, x.shape[-1], size));
  }
  if (quantizes) regions.reserve(tokens, sizeof(float));
  if (quantizes) regions.reserve(1, quantize_dynamic_workspace(x));
  if (quantizes && needs.rotation != 0 && x.strides[-1] != 1) {
    regions.reserve(tokens, float_row_bytes(x));
  }
  if (needs.token_sums) regions.reserve(tokens, sizeof(int32_t));
  return regions.bytes();
}

View Staging::copy_in(std::byte* workspace) const {
  const int64_t pitch = staged_.row_bytes / size_of(staged_.dtype);
  View copy(workspace + copy_, staged_.dtype, x_.shape, x_.device);
  copy.strides[-1] = needs_.feature_major ? pitch : 1;
  int64_t stride = needs_.feature_major ? 1 : pitch;
  for (int axis = x_.shape.rank() - 2; axis >= 0; --axis) {
    copy.strides[axis] = stride;
    const bool ends_matrix = !needs_.flattens && axis == x_.shape.rank() - 2;
    stride = ends_matrix ? staged_.rows * pitch : stride * x_.shape[axis];
  }
  return copy;
}

View Staging::transposed_floats(const Context& context, std::byte* workspace) const {
  const int64_t row_bytes = float_row_bytes(x_);
  auto* to = array_at<uint8_t>(workspace, floats_);
  ActiveBackend(context)->transpose(context, {from_, to, row_bytes, from_.columns * row_bytes});
  const Shape padded = appended(leading(x_.shape, -1), {row_bytes / size_of(x_.dtype)});
  return {to, x_.dtype, x_.shape, row_major_strides(padded), x_.device};
}

View Staging::per_token(std::byte* data, DType dtype) const {
  return {data, dtype, appended(leading(x_.shape, -1), {1}), x_.device};
}

View Staging::scales(std::byte* workspace) const {
  return per_token(workspace + scales_, DType::float32);
}

View Staging::sums(std::byte* workspace) const {
  return per_token(workspace + sums_, DType::int32);
}

Activations Staging::run(const Context& context, std::byte* workspace) const {
  if (route_ == Route::in_place && !needs_.token_sums) return from_;
  const ActiveBackend backend(context);
  Activations staged = staged_;
  auto* to = array_at<uint8_t>(workspace, copy_);
  staged.data = to;
  // Elementwise passes go along whichever axis of the copy is contiguous.
  const auto oriented = [this](const View& view) {
    return needs_.feature_major ? view.transposed() : view;
  };
  // Where the batch is flattened, each of its matrices becomes some tokens of the one.
  const int64_t token_bytes = needs_.feature_major ? 1 : staged.row_bytes;
  const int64_t matrix_bytes =
      from_.batch > staged.batch ? from_.columns * token_bytes : staged.matrix_bytes;
  auto* token_scales = array_at<float>(workspace, scales_);
  switch (route_) {
    case Route::in_place: staged = from_; break;
    case Route::transpose:
      backend->transpose(context, {from_, to, staged.row_bytes, matrix_bytes});
      break;
    case Route::copy:
      backend->elementwise(context, copy_program(oriented(x_), oriented(copy_in(workspace))), {});
      break;
    case Route::rowwise:
    case Route::transpose_then_rowwise:
      RowwiseCall{.x = route_ == Route::rowwise ? x_ : transposed_floats(context, workspace),
                  .quantized = Quantized{copy_in(workspace), scales(workspace), 0, needs_.rotation},
                  .is_dynamic = true}
          .run(context);
      break;
    case Route::quantize_rows:
      backend->quantize_tokens(context,
                               {from_, to, staged.row_bytes, matrix_bytes, token_scales, true});
      break;
    case Route::quantize_columns:
      backend->quantize_columns(context, {from_, to, staged.row_bytes, matrix_bytes, token_scales,
                                          !needs_.feature_major});
      break;
    case Route::quantize_strided:
      quantize_dynamic({context.device, context.stream, {workspace + ranges_, range_bytes_}},
                       oriented(x_), {oriented(copy_in(workspace)), oriented(scales(workspace))});
      break;
  }
  if (needs_.token_sums) backend->sum_rows(context, staged, array_at<int32_t>(workspace, sums_));
  return staged;
}

std::string Staging::describe() const {
  std::string text;
  if (route_ == Route::transpose || route_ == Route::transpose_then_rowwise) {
    text = join("pass: transposes x, since the kernel reads it ",
                needs_.feature_major ? "feature-major\n" : "token-major\n");
  } else if (route_ == Route::copy) {
    text = "pass: copies x, since its rows are not contiguous and aligned\n";
  }
  if (quantizes_) {
    text +=
        join(route_ == Route::quantize_strided ? "passes: quantize" : "pass: quantizes",
             " x to int8 with a scale for each token",
             needs_.rotation == 0 ? "" : join(", rotated in blocks of ", needs_.rotation), '\n');
  }
  if (needs_.token_sums) text += "pass: sums each token, for the weight's zero points\n";
  return text;
}

}  // namespace sievelet
