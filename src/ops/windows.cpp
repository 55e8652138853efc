#include "ops/windows.hpp"

#include "core/checks.hpp"
#include "core/views.hpp"

namespace sievelet {
namespace {

/// Positions along a padded axis, and the steps between them, then fit 32 bits.
constexpr int64_t longest_side = int64_t{1} << 29;

std::string text_of(HeightWidth pair) { return join('(', pair.height, ", ", pair.width, ')'); }

void check_pair(const char* name, HeightWidth pair, int64_t least) {
  if (std::min(pair.height, pair.width) < least ||
      std::max(pair.height, pair.width) > longest_side) {
    fail(name, " is ", text_of(pair), "; expected numbers from ", least, " to ", longest_side);
  }
}

}  // namespace

std::string describe(HeightWidth size, const ConvGeometry& geometry) {
  const HeightWidth end = geometry.padding_end.value_or(geometry.padding);
  return join("kernel ", text_of(size), ", stride ", text_of(geometry.stride), ", padding ",
              text_of(geometry.padding),
              end == geometry.padding ? "" : " before and " + text_of(end) + " after",
              ", dilation ", text_of(geometry.dilation));
}

void check_images(std::string_view name, const Shape& shape) {
  if (shape.rank() != 4) fail(name, " has shape ", shape, "; expected [B, C, H, W]");
  if (shape.elements() < 0 || std::ranges::max(shape) > longest_side ||
      Shape{shape[0], shape[2], shape[3]}.elements() > max_extent) {
    fail(name, " has shape ", shape, "; expected at most ", longest_side, " along each axis and ",
         max_extent, " pixels in all");
  }
}

Windows::Windows(const Shape& x, HeightWidth size, const ConvGeometry& geometry, bool ceil_mode) {
  const HeightWidth end = geometry.padding_end.value_or(geometry.padding);
  check_images("x", x);
  check_pair("the kernel's size", size, 1);
  check_pair("stride", geometry.stride, 1);
  check_pair("dilation", geometry.dilation, 1);
  check_pair("padding", geometry.padding, 0);
  check_pair("padding", end, 0);
  const auto along = [&](int64_t HeightWidth::*axis, int64_t input, const char* name) {
    const int64_t stride = geometry.stride.*axis;
    const int64_t before = geometry.padding.*axis;
    const int64_t padded = before + input + end.*axis;
    const int64_t reach = (size.*axis - 1) * (geometry.dilation.*axis) + 1;
    const int64_t room = padded - reach + (ceil_mode ? stride - 1 : 0);
    int64_t output = room < 0 ? 0 : room / stride + 1;
    if (ceil_mode && (output - 1) * stride >= before + input) --output;
    if (output <= 0) {
      fail("x has shape ", x, ", which gives no output with ", describe(size, geometry),
           "; expected a padded ", name, " of at least ", reach, ", not ", padded);
    }
    return Window{static_cast<int32_t>(input),      static_cast<int32_t>(output),
                  static_cast<int32_t>(size.*axis), static_cast<int32_t>(stride),
                  static_cast<int32_t>(before),     static_cast<int32_t>(geometry.dilation.*axis)};
  };
  down = along(&HeightWidth::height, x[2], "height");
  across = along(&HeightWidth::width, x[3], "width");
  check_images("the result", result_shape(x[0], 1));
}

Images images_of(const View& view) {
  Images images{.data = view.data,
                .dtype = view.dtype,
                .batch = static_cast<int32_t>(view.shape[0]),
                .channels = static_cast<int32_t>(view.shape[1])};
  const auto stride = [&](int axis, int64_t otherwise) {
    return view.shape[axis] == 1 ? otherwise : view.strides[axis];
  };
  images.channel_stride = stride(1, 1);
  images.pixel_stride = stride(3, stride(2, stride(0, round_up(view.shape[1], 16))));
  images.row_stride = stride(2, view.shape[3] * images.pixel_stride);
  images.image_stride = stride(0, view.shape[2] * images.row_stride);
  return images;
}

Source source_of(const Parameter& parameter) {
  if (!parameter.array) return {.constant = static_cast<float>(parameter.number)};
  const View& array = *parameter.array;
  return {.data = array.data,
          .row_stride = broadcast_stride(array, -4),
          .column_stride = broadcast_stride(array, -3),
          .dtype = array.dtype};
}

View channels_last(const void* data, DType dtype, const Shape& shape, Device device) {
  if (shape.rank() != 4) fail("shape is ", shape, "; expected [B, C, H, W]");
  const Shape strides = row_major_strides({shape[0], shape[2], shape[3], shape[1]});
  return {data, dtype, shape, {strides[0], 1, strides[1], strides[2]}, device};
}

}  // namespace sievelet
