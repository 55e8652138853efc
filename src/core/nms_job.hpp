// One description for every dialect of NMS and for `detect`. Both back ends run the same engine:
// collect candidates, cut each list to `top_k`, sort, suppress, write.
#pragma once

#include <algorithm>

#include "core/numbers.hpp"
#include "core/rotated_boxes.hpp"
#include "sievelet/detect.hpp"

namespace sievelet {

/// An array with one part for each image, indexed by box, class and coordinate.
struct Field {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t strides[3] = {};
  int64_t image_strides[Shape::max_rank] = {};
};

enum class Dialect : uint8_t {
  torchvision,
  mxnet,  ///< areas are not negative, and come straight from a width and a height
  onnx,   ///< corners may be of either diagonal
};

struct NmsJob {
  enum Name : uint8_t {
    boxes,
    scores,
    classes,
    counts,
    anchors,
    objectness,
    image_sizes,
    class_thresholds,
    angles,
    records,  ///< rows that survivors take along
    out_indices,
    out_count,
    out_scores,
    out_boxes,
    out_classes,
    out_records,
    field_count,
  };
  static constexpr int max_levels = 16;
  static constexpr int max_listed_class = 4095;

  Field fields[field_count];
  int image_rank = 0;
  int32_t image_extents[Shape::max_rank] = {};
  int32_t images = 1;
  int32_t box_count = 0;
  int32_t class_count = 1;  ///< of scores for each box

  ScoreActivation activation = ScoreActivation::none;
  bool multi_label = true;
  bool filters_scores = false;
  bool has_background = false;
  double score_threshold = 0;
  int64_t background = 0;
  bool filters_classes = false;
  /// A bit for each. It travels with the launch, so that a CUDA graph can capture it.
  uint32_t listed_classes[max_listed_class / 32 + 1] = {};

  int level_count = 1;
  int32_t level_ends[max_levels] = {};
  bool lists_by_class = false;
  int32_t top_k = INT32_MAX;
  int32_t list_room = 0;  ///< the keys that each list can hold; 0 for all of its candidates
  int32_t max_out = 0;

  Dialect dialect = Dialect::torchvision;
  BoxFormat box_format = BoxFormat::xyxy;
  float box_weights[4] = {1, 1, 1, 1};
  bool clips = false;
  float image_size[2] = {};
  bool drops_small = false;
  float min_size = 0;

  /// All boxes take part, as torchvision's corners, and only their indices are wanted.
  bool is_plain = false;
  bool by_class = false;
  bool by_level = false;
  /// Rounded down to float32 unless the boxes are float64, which changes no comparison.
  double iou_threshold = 0;
  bool is_rotated = false;
  RotatedTest rotated;
  bool greedy = true;  ///< only rotated boxes have the other rule
  bool soft = false;
  Decay decay = Decay::linear;
  float sigma = 1;

  int32_t record_width = 0;
  int32_t coordinate_start = 0;
  BoxFormat out_format = BoxFormat::xyxy;

  [[nodiscard]] SIEVELET_INLINE bool has(Name name) const { return fields[name].data != nullptr; }
  [[nodiscard]] SIEVELET_INLINE bool is_double() const {
    return fields[boxes].dtype == DType::float64 && !is_rotated;
  }
  /// Whether a decoded box may take as many bytes as one of doubles.
  [[nodiscard]] SIEVELET_INLINE bool has_wide_boxes() const { return is_double() || is_rotated; }

  [[nodiscard]] SIEVELET_INLINE bool lists_class(int32_t label) const {
    return label <= max_listed_class && (listed_classes[label / 32] >> label % 32 & 1) != 0;
  }

  /// Candidates for each box.
  [[nodiscard]] SIEVELET_INLINE int32_t labels() const { return multi_label ? class_count : 1; }
  [[nodiscard]] SIEVELET_INLINE int32_t candidates() const { return box_count * labels(); }

  /// Whether a box's scores must be looked at together before any becomes a candidate.
  [[nodiscard]] SIEVELET_INLINE bool summarizes() const {
    return activation == ScoreActivation::softmax || (!multi_label && class_count > 1);
  }

  [[nodiscard]] SIEVELET_INLINE int level_of(int32_t box) const {
    int level = 0;
    while (level + 1 < level_count && box >= level_ends[level]) ++level;
    return level;
  }

  // Candidates are collected in lists, each with its own `top_k` and its own stretch of one array.

  [[nodiscard]] SIEVELET_INLINE bool cuts() const { return top_k < candidates(); }
  [[nodiscard]] SIEVELET_INLINE int lists() const {
    return !cuts() ? 1 : lists_by_class ? class_count : level_count;
  }
  [[nodiscard]] SIEVELET_INLINE int list_of(int32_t box, int32_t label) const {
    return !cuts() ? 0 : lists_by_class ? label : level_of(box);
  }
  [[nodiscard]] SIEVELET_INLINE int32_t list_start(int list) const {
    if (list_room > 0) return list * list_room;
    return list == 0 ? 0 : lists_by_class ? list * box_count : level_ends[list - 1] * labels();
  }
  /// The keys that all lists together can hold.
  [[nodiscard]] SIEVELET_INLINE int32_t collected() const {
    return list_room > 0 ? lists() * list_room : candidates();
  }
  /// The most candidates that outlast `top_k`.
  [[nodiscard]] SIEVELET_INLINE int32_t selected() const {
    const int64_t most = int64_t{top_k} * lists();
    return most < candidates() ? static_cast<int32_t>(most) : candidates();
  }
  /// The most boxes that later ones must be tested against.
  [[nodiscard]] SIEVELET_INLINE int32_t suppressors() const {
    return soft || !greedy || selected() < max_out ? selected() : max_out;
  }

  /// Makes memory follow `top_k`. A list that overflows learns from the keys that it holds how good
  /// a key must be, so the room is several times `top_k`, and enough that most lists never
  /// overflow.
  void limit_lists() {
    constexpr int64_t least_total = 1 << 17;
    const int64_t room = std::max(4 * int64_t{top_k}, ceil_div(least_total, lists()));
    list_room = cuts() && room * lists() < candidates() ? static_cast<int32_t>(room) : 0;
  }
};

/// ONNX's list of (batch, class, box) from the padded results for each batch and class.
struct Selections {
  const int64_t* indices;
  const int64_t* counts;
  int32_t lists;
  int32_t classes;
  int32_t max_out;
  int64_t* out;
  int64_t row_stride;
  int64_t column_stride;
  int64_t* total;

  /// Writes place `slot` of a list, given the number of selections in the lists before it. Rows
  /// of padding fill the output from its end.
  SIEVELET_INLINE void write(int32_t list, int32_t slot, int64_t before) const {
    const int64_t place = int64_t{list} * max_out + slot;
    const bool kept = slot < counts[list];
    const int64_t padding_before = place - before - counts[list];
    const int64_t row = kept ? before + slot : int64_t{lists} * max_out - 1 - padding_before;
    out[row * row_stride] = kept ? list / classes : -1;
    out[row * row_stride + column_stride] = kept ? list % classes : -1;
    out[row * row_stride + 2 * column_stride] = indices[place];
  }
};

}  // namespace sievelet
