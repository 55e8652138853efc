#include "weights/format.hpp"

#include <algorithm>
#include <array>

namespace sievelet::weights {
namespace {

struct FormatOf {
  const Format& operator()(const PanelsLayout&) const { return panels_format; }
  const Format& operator()(const BlocksLayout&) const { return blocks_format; }
  const Format& operator()(const StripsLayout&) const { return strips_format; }
  const Format& operator()(const BandsLayout&) const { return bands_format; }
  const Format& operator()(const GatherLayout&) const { return gather_format; }
  const Format& operator()(const TwoFourLayout&) const { return two_four_format; }
};

constexpr std::array quantization_arrays = {
    &QuantizationArrays::scales, &QuantizationArrays::zero_points, &QuantizationArrays::sums};

}  // namespace

const Format& format_of(const Layout& layout) { return std::visit(FormatOf(), layout.format); }

void choose_format(Layout& layout, Architecture architecture, int vector, double widening) {
  const DType element = layout.type.element;
  const bool on_cpu = architecture == Architecture::cpu;
  if (vector == 0 && element == DType::int8) {
    layout.format = on_cpu ? FormatLayout(PanelsLayout()) : BlocksLayout();
    return;
  }
  const auto choose = [&](auto format, int strip, int height) {
    format.height = height;
    layout.format = format;
    layout.type.pattern = Pattern::column_vectors;
    layout.type.vector = strip;
  };
  if (vector == 0) vector = 128;
  if (on_cpu) return choose(StripsLayout(), vector, vector);

  // Tensor cores multiply a kept entry about six times as fast as the CUDA cores, padding counted.
  constexpr double tensor_core_gain = 6;
  const bool too_scattered = vector == 1 || (vector < 8 && widening > tensor_core_gain);
  if (element == DType::float32 || (is_half(element) && too_scattered)) {
    return choose(StripsLayout(), 1, 1);
  }
  const bool on_hopper = architecture == Architecture::sm90;
  if (on_hopper && is_half(element) && vector >= gather::features) {
    return choose(GatherLayout(), vector, vector);
  }
  // Only Hopper has a kernel that gains from strips that are taller than a band.
  const int strip = std::max(8, on_hopper ? vector : std::min(vector, bands::features));
  choose(BandsLayout{{}, on_hopper ? bands::per_block : 1}, strip, bands::features);
}

bool choose_two_four(Layout& layout, Architecture architecture) {
  // What is left out counts as 0, which is no zero point but that one.
  if (architecture == Architecture::cpu || layout.type.element == DType::float32 ||
      layout.type.has_zero_points) {
    return false;
  }
  layout.format = TwoFourLayout();
  layout.type.pattern = Pattern::two_four;
  return true;
}

Layout typical_layout(Architecture architecture, DType dtype, int32_t features, int32_t depth,
                      int vector, double density) {
  const double widening = vector > 0 ? std::min(8.0 / vector, 1 / std::max(density, 1e-6)) : 1;
  Layout layout{.type = OperandType::of(dtype), .features = features, .depth = depth};
  choose_format(layout, architecture, vector, widening);
  if (vector > 0 && layout.type.vector > vector) density *= widening;
  layout.bytes = static_cast<size_t>(density * depth * features * layout.type.element_bytes());
  if (const auto estimate = format_of(layout).estimate) estimate(layout, density * depth);
  return layout;
}

int granule_of(const Layout& layout) {
  const auto granule = format_of(layout).granule;
  return granule == nullptr ? 0 : granule(layout);
}

Layout slice(Layout layout, int64_t first, int64_t rows) {
  layout.features = static_cast<int32_t>(rows);
  if (layout.type.has_scales()) {
    for (const auto array : quantization_arrays) layout.quantization.*array += 4 * first;
  }
  format_of(layout).slice(layout, first);
  return layout;
}

Layout concat(const Layout& like, std::span<const Part> parts, Image& image) {
  Layout layout{.type = like.type, .depth = like.depth, .format = like.format};
  for (const Part& part : parts) layout.features += part.layout.features;
  if (layout.type.has_scales()) {
    for (const auto array : quantization_arrays) {
      layout.quantization.*array = concat_array(parts, image, [array](const Layout& part) {
        return Extent{part.quantization.*array, int64_t{4} * part.features};
      });
    }
  }
  format_of(layout).concat(parts, layout, image);
  return layout;
}

size_t concat_array(std::span<const Part> parts, Image& image,
                    const std::function<Extent(const Layout&)>& extent_of) {
  size_t total = 0;
  for (const Part& part : parts) total += extent_of(part.layout).bytes;
  const size_t start = image.extend(total);
  uint8_t* to = image.bytes.data() + start;
  for (const Part& part : parts) {
    const Extent extent = extent_of(part.layout);
    copy_bytes(part.device, to, part.data + extent.start, extent.bytes);
    to += extent.bytes;
  }
  return start;
}

}  // namespace sievelet::weights
