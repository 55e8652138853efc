// Bringing a product's activations into the form that its kernel reads.
#pragma once

#include <string>

#include "core/workspace.hpp"
#include "plan/backend.hpp"
#include "sievelet/operand.hpp"

namespace sievelet {

/// What a kernel wants of x.
struct StagingNeeds {
  bool feature_major = false;
  bool flattens = false;  ///< the whole batch as one matrix; token-major kernels always want that
  bool integers = false;
  bool token_sums = false;
  bool copies = false;  ///< to rows that start on cache lines, even if x could be read in place
  int rotation = 0;     ///< of floats, before they are quantized; only for a token-major kernel
};

/// The distance between the rows of a matrix that we lay out for a product. Sparse kernels read
/// whole pieces of tokens, and a GPU is much slower on rows that straddle cache lines.
int64_t padded_row_bytes(Device device, int64_t columns, int size);

class Staging {
 public:
  /// `x` is `[..., T, K]`, and not empty. Room for the copies is taken from `regions`.
  Staging(const View& x, const StagingNeeds& needs, Regions& regions);

  /// The most workspace that this x, or one with fewer tokens, can take.
  static size_t most_bytes(const View& x, const StagingNeeds& needs);

  /// Whether a kernel with these needs reads x as it lies.
  static bool is_needless(const View& x, const StagingNeeds& needs);

  /// The power of two, at most a cache line, at whose multiples such a kernel finds the rows of x.
  /// It is 0 if the kernel reads a copy.
  static int alignment_in_place(const View& x, const StagingNeeds& needs);

  Activations run(const Context& context, std::byte* workspace) const;

  /// `[..., T, 1]` arrays that `run` fills in.
  [[nodiscard]] bool quantizes() const { return quantizes_; }
  [[nodiscard]] bool sums_tokens() const { return needs_.token_sums; }
  [[nodiscard]] View scales(std::byte* workspace) const;
  [[nodiscard]] View sums(std::byte* workspace) const;

  /// A line for each pass.
  [[nodiscard]] std::string describe() const;

 private:
  enum class Route : uint8_t {
    in_place,
    transpose,
    copy,
    rowwise,
    transpose_then_rowwise,
    quantize_rows,
    quantize_columns,
    quantize_strided
  };

  /// Also sets `from_`, for the routes that read x as matrices.
  [[nodiscard]] Route choose_route();
  [[nodiscard]] View copy_in(std::byte* workspace) const;
  /// A float copy of x with contiguous rows, for `transpose_then_rowwise`.
  [[nodiscard]] View transposed_floats(const Context& context, std::byte* workspace) const;
  [[nodiscard]] View per_token(std::byte* data, DType dtype) const;

  View x_;
  StagingNeeds needs_;
  bool quantizes_;
  Activations from_{};
  Route route_;
  Activations staged_{};  ///< without its address
  size_t copy_ = 0;
  size_t floats_ = 0;
  size_t scales_ = 0;
  size_t sums_ = 0;
  size_t ranges_ = 0;
  size_t range_bytes_ = 0;
};

}  // namespace sievelet
