#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "sievelet/array.hpp"
#include "sievelet/matrix.hpp"
#include "sievelet/operand.hpp"
#include "sievelet/pattern.hpp"

namespace sievelet {

/// A `vector` argument is a strip height: 1 (CSR), 2, 4, ... 128. This value lets the library
/// choose.
inline constexpr int auto_vector = -1;
/// The `vector` of a weight that has no column vectors.
inline constexpr int dense_vector = 0;

/// The optional arguments of `pack`.
struct PackOptions {
  int vector = auto_vector;           ///< by default detected from the zeros
  std::optional<Operand> gate = {};   ///< a second projection of the same shape and type
  std::optional<DType> dtype = {};    ///< rounds a float weight to another float type
  std::optional<Device> device = {};  ///< by default the weight's
  /// Provides the buffer: on `device`, aligned to 256 bytes, and outliving the `Weight`.
  /// Without it the `Weight` owns its buffer.
  std::function<void*(std::size_t bytes)> allocate = {};
  /// `Pattern::two_four` asks for 2:4, which is never detected. `vector` chooses among the others.
  std::optional<Pattern> pattern = {};
};

/// A matrix or a convolution's filter, laid out for one device: a descriptor over one relocatable
/// buffer. Immutable, cheap to copy, and safe to use from many threads and streams.
class Weight {
 public:
  /// A weight's values on the host. `scale` and `zero_point` are `[N]`, for integer weights only.
  struct Values {
    Array values;
    Array scale;
    Array zero_point;
  };

  /// `[N, K]` for a matrix, and `[N, C, R, S]` for a filter.
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] Pattern pattern() const;
  /// The height of a strip, or `dense_vector` if it has none.
  [[nodiscard]] int vector() const;
  /// The share of the matrix that its pattern keeps.
  [[nodiscard]] double density() const;
  /// Whether `PackOptions::gate` was given.
  [[nodiscard]] bool has_gate() const;
  /// The block size of the rotation that the weight was quantized with, or 0. A product rotates a
  /// float x to match.
  [[nodiscard]] int rotation() const;

  /// The values that were packed, or those of the gate, still rotated. Synchronous.
  [[nodiscard]] Values to_dense(bool gate = false) const;

  /// The packed bytes, on `device()`.
  [[nodiscard]] std::span<const std::byte> buffer() const;
  /// The same weight over a finished copy of `buffer()` that the caller owns, on the same device.
  [[nodiscard]] Weight relocated(const void* copy) const;

  /// Not part of the public interface.
  struct Packed;
  explicit Weight(std::shared_ptr<const Packed> packed) : packed_(std::move(packed)) {}
  [[nodiscard]] const Packed& packed() const { return *packed_; }

 private:
  std::shared_ptr<const Packed> packed_;
};

/// Packs a float array, or a `Quantized` with a scale for the whole or for each row. Synchronous.
Weight pack(const Operand& weight, const PackOptions& options = {});
Weight pack(const Matrix& weight, const PackOptions& options = {});

}  // namespace sievelet
