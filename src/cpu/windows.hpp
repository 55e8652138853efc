// Reading a convolution's windows as the rows of a matrix that is never written down.
#pragma once

#include <algorithm>
#include <cstring>

#include "plan/images.hpp"

namespace sievelet::cpu {

/// Columns `depth` up to `depth + bytes` of the window of one result. They are read in place if
/// they are contiguous in x, and otherwise gathered in `scratch`.
inline const uint8_t* read_window(const Convolution& conv, int32_t index, int64_t depth, int bytes,
                                  uint8_t* scratch) {
  const auto [image, row, column] = conv.pixel_at(index);
  const Images& x = conv.x;
  const Window& across = conv.across;
  const int32_t channels = conv.order.channels;
  // The taps of a filter row are one run of bytes, unless there are gaps or padding between them.
  const bool joins = across.dilation == 1 && x.pixel_stride == channels &&
                     across.holds(across.at(column)) &&
                     across.holds(across.at(column, across.size - 1));
  const int32_t runs_in_row = joins ? 1 : across.size;
  const int32_t run_bytes = joins ? across.size * channels : channels;
  const auto first_run = static_cast<int32_t>(depth) / run_bytes;
  int32_t skipped = static_cast<int32_t>(depth) % run_bytes;
  int32_t filter_row = first_run / runs_in_row;
  int32_t tap = first_run % runs_in_row;
  for (int done = 0; done < bytes; skipped = 0) {
    const int count = std::min(bytes - done, run_bytes - skipped);
    const int32_t down = conv.down.at(row, filter_row);
    const int32_t along = across.at(column, tap);
    if (conv.down.holds(down) && across.holds(along)) {
      const uint8_t* from = static_cast<uint8_t*>(x.data) + x.offset(image, down, along) + skipped;
      if (count == bytes) return from;
      std::memcpy(scratch + done, from, count);
    } else {
      std::memset(scratch + done, parameter_at<int>(conv.zero_point, image), count);
    }
    done += count;
    if (++tap == runs_in_row) tap = 0, ++filter_row;
  }
  return scratch;
}

/// The dense product, with the windows as its tokens.
void convolve(const Context& context, const Product& product, const Convolution& conv,
              const Program& program);

}  // namespace sievelet::cpu
