// What the packers of the sparse formats share. A unit is a strip or a band.
#pragma once

#include "weights/format.hpp"

namespace sievelet::weights {

/// Counts the steps of units with these lengths into `sparse`, and returns them longest first.
std::vector<int32_t> order_units(SparseLayout& sparse, const std::vector<int64_t>& lengths);

/// That the steps can be counted in the 32-bit offsets of a GPU's format.
void check_steps(const SparseLayout& sparse);

/// Where each unit lies in the order of a GPU's format.
std::vector<int32_t> places_of(const SparseLayout& sparse, int64_t rows, const uint8_t* bytes);

/// Gives every unit of these rows `steps` steps.
void set_even_steps(SparseLayout& sparse, int64_t rows, int64_t steps);

/// Units are listed longest first, so only equal ones lie in the order of their rows, and can be
/// sliced and joined.
bool has_even_steps(const SparseLayout& sparse, int64_t rows);

/// `Format::slice` for such units, which have `offsets` entries each in that table.
void slice_units(SparseLayout& sparse, int offsets, int64_t first, int64_t rows);

/// The parts of a `Format::concat` of such units.
class UnitJoiner {
 public:
  UnitJoiner(std::span<const Part> parts, Image& image) : parts_(parts), image_(image) {}

  /// Joins the values, indices, offsets and order. A step takes so many bytes of the first two.
  void join(Layout& layout, SparseLayout& sparse, int offsets, int value_bytes, int index_bytes);

  /// Joins an array that has `bytes` for each step.
  size_t join_by_step(const std::function<size_t(const Layout&)>& start_of, int64_t bytes);

 private:
  std::span<const Part> parts_;
  Image& image_;
};

}  // namespace sievelet::weights
