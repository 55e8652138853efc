#include "weights/filter.hpp"

#include "core/checks.hpp"

namespace sievelet {

Filter Filter::of(std::string_view name, const Shape& shape) {
  // On any device K then has room for the padding of its channels.
  constexpr int64_t most = max_extent / 2;
  const auto entries = [&](int64_t channels) {
    return static_cast<double>(channels) * static_cast<double>(shape[2]) *
           static_cast<double>(shape[3]);
  };
  if (shape.rank() != 4 || std::min(shape[0], shape[1]) < 0 || std::min(shape[2], shape[3]) < 1 ||
      std::max(shape[0], shape[1]) > most || entries(shape[1] + FilterOrder::atom_bytes) > most) {
    fail(name, " has shape ", shape, "; expected [N, C, R, S] with R and S at least 1, and both N ",
         "and (C + 32) R S at most ", most);
  }
  return {static_cast<int32_t>(shape[1]), static_cast<int32_t>(shape[2]),
          static_cast<int32_t>(shape[3])};
}

FilterOrder FilterOrder::of(const Filter& filter, Architecture architecture) {
  const auto [channels, rows, taps] = filter;
  if (architecture == Architecture::cpu) return {rows, taps, 0, channels, channels, channels};
  if (channels > 0 && channels < 16 && taps > 1) {
    const int32_t pitch = round_up(channels, 4);
    return {rows, 1, pitch, taps * pitch, round_up(taps * pitch, atom_bytes), chunk_bytes};
  }
  return {rows, taps, 0, channels, round_up(channels, atom_bytes), chunk_bytes};
}

std::vector<int32_t> FilterOrder::columns(const Filter& filter) const {
  std::vector<int32_t> list;
  list.reserve(filter.entries());
  for (int32_t channel = 0; channel < filter.channels; ++channel) {
    const int32_t first = channel / chunk * chunk;
    const int32_t pitch = fold_pitch != 0 ? fold_pitch : chunk_at(first);
    for (int32_t row = 0; row < rows; ++row) {
      const auto start = static_cast<int32_t>(row * row_depth()) + first * taps + channel - first;
      for (int32_t tap = 0; tap < filter.width; ++tap) list.push_back(start + tap * pitch);
    }
  }
  return list;
}

}  // namespace sievelet
