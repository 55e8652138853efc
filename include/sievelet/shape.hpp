#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>

namespace sievelet {

/// The extents of an array, or its strides. A negative axis counts from the end.
class Shape {
 public:
  static constexpr int max_rank = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> extents) {
    for (const std::int64_t extent : extents) push_back(extent);
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::int64_t elements() const;

  std::int64_t& operator[](int axis) { return extents_[axis < 0 ? rank_ + axis : axis]; }
  std::int64_t operator[](int axis) const { return extents_[axis < 0 ? rank_ + axis : axis]; }
  [[nodiscard]] const std::int64_t* begin() const { return extents_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return extents_.data() + rank_; }

  void push_back(std::int64_t extent) {
    if (rank_ == max_rank) refuse_rank();
    extents_[rank_++] = extent;
  }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  [[noreturn]] static void refuse_rank();

  std::array<std::int64_t, max_rank> extents_{};
  int rank_ = 0;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace sievelet
