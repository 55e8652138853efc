// Reading one image's candidates and writing its results, for the CPU and the GPU alike.
#pragma once

#include <cmath>

#include "core/boxes.hpp"
#include "core/nms_job.hpp"

namespace sievelet {

/// A candidate. Keys are distinct, and the best is the least.
struct alignas(16) Key {
  uint64_t order;
  uint32_t index;  ///< box * labels + label
  int32_t label;

  [[nodiscard]] SIEVELET_INLINE bool operator<(const Key& other) const {
    return order < other.order || (order == other.order && index < other.index);
  }

  static SIEVELET_INLINE Key worst() { return {~uint64_t{0}, ~uint32_t{0}, 0}; }
};

/// Bits that rise as a score falls. NaN comes first, and the two zeros are equal.
template <class Bits, class Real>
SIEVELET_INLINE Bits falling_order(Real score) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto bits = bits_as<Bits>(score + Real{0});
  return std::isnan(score) ? 0 : (bits & sign) != 0 ? bits : ~bits ^ sign;
}

/// What the candidates of one box need to know of all its scores.
struct Summary {
  float largest = 0;
  float total = 1;
  int32_t best = 0;
};

/// A decoded candidate. Only those of one group suppress each other.
template <class Real>
struct Candidate {
  Box<Real> box;
  int64_t group;
};

static_assert(sizeof(Candidate<Rotated>) <= sizeof(Candidate<double>));

class NmsImage {
 public:
  /// Where the image's part of a field starts.
  static SIEVELET_INLINE int64_t start_of(const NmsJob& job, int name, int32_t image) {
    int64_t start = 0;
    for (int axis = job.image_rank - 1; axis >= 0; --axis) {
      start += image % job.image_extents[axis] * job.fields[name].image_strides[axis];
      image /= job.image_extents[axis];
    }
    return start;
  }

  /// `starts` holds `start_of` each field.
  SIEVELET_INLINE NmsImage(const NmsJob& job, const int64_t* starts) : job_(job), starts_(starts) {}

  [[nodiscard]] SIEVELET_INLINE int64_t start(NmsJob::Name name) const { return starts_[name]; }

  [[nodiscard]] SIEVELET_INLINE int32_t box_count() const {
    if (!job_.has(NmsJob::counts)) return job_.box_count;
    const auto count = read<int64_t>(NmsJob::counts);
    return static_cast<int32_t>(count < 0 ? 0 : count < job_.box_count ? count : job_.box_count);
  }

  [[nodiscard]] SIEVELET_INLINE Summary summarize(int32_t box) const {
    constexpr int batch = 8;  // loads in flight at once
    Summary summary{.largest = -infinity, .best = -1};
    float best = -infinity;
    for (int32_t first = 0; first < job_.class_count; first += batch) {
      float raw[batch];
      read_scores(box, first, raw);
      SIEVELET_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i >= job_.class_count) break;
        summary.largest = raw[i] > summary.largest ? raw[i] : summary.largest;
        // NOLINTNEXTLINE(misc-redundant-expression): a NaN differs from itself
        const bool wins = summary.best < 0 || raw[i] > best || (raw[i] != raw[i] && best == best);
        if (wins && !is_background(first + i)) best = raw[i], summary.best = first + i;
      }
    }
    if (job_.activation != ScoreActivation::softmax) return summary;
    summary.total = 0;
    for (int32_t first = 0; first < job_.class_count; first += batch) {
      float raw[batch];
      read_scores(box, first, raw);
      SIEVELET_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < job_.class_count) summary.total += expf(raw[i] - summary.largest);
      }
    }
    return summary;
  }

  /// Makes the key of one of a box's candidates; false if that one does not take part.
  /// `key` must start as zeros.
  SIEVELET_INLINE bool collect(int32_t box, int32_t choice, const Summary& summary,
                               Key& key) const {
    key.index = box * job_.labels() + choice;
    key.label = job_.multi_label ? choice : summary.best;
    if (key.label < 0 || (job_.has_background && is_background(class_of(box, key)))) return false;
    if (job_.filters_classes && !job_.lists_class(key.label)) return false;
    if (!job_.has(NmsJob::scores)) return true;
    if (job_.fields[NmsJob::scores].dtype == DType::float64) {
      const auto score = read<double>(NmsJob::scores, box, key.label);
      key.order = falling_order<uint64_t>(score);
      return !job_.filters_scores || score > job_.score_threshold;
    }
    const auto raw = read<float>(NmsJob::scores, box, key.label);
    const float score = activated(raw, box, summary);
    key.order = uint64_t{falling_order<uint32_t>(score)} << 32;
    if (job_.activation == ScoreActivation::sigmoid && !job_.has(NmsJob::objectness)) {
      // Close logits share a score. They stay as a sort by logit within each level leaves them.
      key.order |= uint32_t(job_.level_of(box)) << 28 | falling_order<uint32_t>(raw) >> 4;
    }
    return passes(score) &&
           (!job_.has(NmsJob::class_thresholds) || score > threshold_of(key.label));
  }

  [[nodiscard]] SIEVELET_INLINE float threshold_of(int32_t label) const {
    return read<float>(NmsJob::class_thresholds, label);
  }

  [[nodiscard]] SIEVELET_INLINE bool passes(float score) const {
    return !job_.filters_scores || score > static_cast<float>(job_.score_threshold);
  }

  [[nodiscard]] SIEVELET_INLINE float score_of(const Key& key) const {
    if (job_.fields[NmsJob::scores].dtype == DType::float64) {
      return read<float>(NmsJob::scores, box_of(key), key.label);
    }
    const auto order = static_cast<uint32_t>(key.order >> 32);
    return bits_as<float>(order >> 31 != 0 ? order : ~order ^ 0x80000000U);
  }

  /// False for a box that is too small to take part.
  template <class Real>
  SIEVELET_INLINE bool decode(const Key& key, Candidate<Real>& candidate) const {
    const int32_t source = box_of(key);
    Real raw[4];
    SIEVELET_UNROLL
    for (int i = 0; i < 4; ++i) raw[i] = read<Real>(NmsJob::boxes, source, key.label, i);
    Box<Real>& box = candidate.box;
    decode_axis(source, 0, raw[0], raw[2], box.left, box.right);
    decode_axis(source, 1, raw[1], raw[3], box.top, box.bottom);
    const bool given = job_.dialect == Dialect::mxnet && job_.box_format != BoxFormat::xyxy;
    const Real width = given ? raw[2] : box.right - box.left;
    const Real height = given ? raw[3] : box.bottom - box.top;
    box.area = job_.dialect == Dialect::mxnet && (width < 0 || height < 0) ? 0 : width * height;
    candidate.group = group_of(source, key);
    return is_large_enough(width, height);
  }

  SIEVELET_INLINE bool decode(const Key& key, Candidate<Rotated>& candidate) const {
    const int32_t source = box_of(key);
    const auto raw = [&](int i) { return read<float>(NmsJob::boxes, source, key.label, i); };
    candidate = {
        Box<Rotated>::of(raw(0), raw(1), raw(2), raw(3), read<float>(NmsJob::angles, source)),
        group_of(source, key)};
    return is_large_enough(candidate.box.width, candidate.box.height);
  }

  template <class Real>
  [[nodiscard]] SIEVELET_INLINE Core core(const Box<Real>& box) const {
    return core_of(box, job_.iou_threshold);
  }
  [[nodiscard]] SIEVELET_INLINE Core core(const Box<Rotated>& box) const {
    return job_.rotated.core_of(box);
  }

  [[nodiscard]] SIEVELET_INLINE bool suppresses(const Candidate<Rotated>& a,
                                                const Candidate<Rotated>& b) const {
    return a.group == b.group && job_.rotated.passes(a.box, b.box);
  }

  template <class Real>
  [[nodiscard]] SIEVELET_INLINE bool suppresses(const Candidate<Real>& a,
                                                const Candidate<Real>& b) const {
    return a.group == b.group &&
           intersection_over_union(a.box, b.box) > static_cast<Real>(job_.iou_threshold);
  }

  /// What Soft-NMS makes of `other`'s score once `kept` is chosen.
  template <class Real>
  [[nodiscard]] SIEVELET_INLINE float decayed(float score, const Candidate<Real>& kept,
                                              const Candidate<Real>& other) const {
    const Real overlap = intersection_over_union(kept.box, other.box);
    if (kept.group != other.group || !(overlap > 0)) return score;
    const auto iou = static_cast<float>(overlap);
    if (job_.decay == Decay::gaussian) return score * expf(-(iou * iou) / job_.sigma);
    return overlap > static_cast<Real>(job_.iou_threshold) ? score * (1 - iou) : score;
  }

  template <class Real>
  SIEVELET_INLINE void write_kept(int32_t slot, const Key& key, const Box<Real>& box,
                                  float score) const {
    write_result(slot, box_of(key), key.label, box, score);
    if (!job_.has(NmsJob::out_records)) return;
    const int32_t row = box_of(key);
    for (int32_t column = 0; column < job_.record_width; ++column) {
      write(NmsJob::out_records, slot, column, read<Real>(NmsJob::records, row, column));
    }
    if (job_.out_format == job_.box_format) return;
    const bool centre = job_.out_format == BoxFormat::cxcywh;
    const int32_t start = job_.coordinate_start;
    write(NmsJob::out_records, slot, start, centre ? (box.left + box.right) / 2 : box.left);
    write(NmsJob::out_records, slot, start + 1, centre ? (box.top + box.bottom) / 2 : box.top);
    write(NmsJob::out_records, slot, start + 2, centre ? box.right - box.left : box.right);
    write(NmsJob::out_records, slot, start + 3, centre ? box.bottom - box.top : box.bottom);
  }

  SIEVELET_INLINE void write_kept(int32_t slot, const Key& key, const Box<Rotated>& box,
                                  float score) const {
    write_result(slot, box_of(key), key.label, Box<float>{box.x, box.y, box.width, box.height},
                 score);
    write_exactly(NmsJob::out_boxes, slot, 4, box.angle);
  }

  SIEVELET_INLINE void write_padding(int32_t slot) const {
    write_result(slot, -1, -1, Box<float>{}, 0);
    if (job_.is_rotated) write_exactly(NmsJob::out_boxes, slot, 4, 0.0F);
    for (int32_t column = 0; column < job_.record_width; ++column) {
      write(NmsJob::out_records, slot, column, -1.0F);
    }
  }

  SIEVELET_INLINE void write_count(int32_t count) const {
    write_exactly<int64_t>(NmsJob::out_count, 0, 0, count);
  }

 private:
  [[nodiscard]] SIEVELET_INLINE int64_t offset(NmsJob::Name name, int32_t i, int32_t j,
                                               int32_t k = 0) const {
    const int64_t* strides = job_.fields[name].strides;
    return starts_[name] + i * strides[0] + j * strides[1] + k * strides[2];
  }

  template <class T>
  [[nodiscard]] SIEVELET_INLINE T read(NmsJob::Name name, int32_t i = 0, int32_t j = 0,
                                       int32_t k = 0) const {
    const Field& field = job_.fields[name];
    const int64_t at = offset(name, i, j, k);
    if (field.dtype == DType::float32) return T(static_cast<const float*>(field.data)[at]);
    return load_as<T>(field.data, field.dtype, at);
  }

  /// Past the last class it repeats that one's score.
  template <int Count>
  SIEVELET_INLINE void read_scores(int32_t box, int32_t first, float (&raw)[Count]) const {
    const Field& field = job_.fields[NmsJob::scores];
    const auto read_all = [&](DType dtype) {
      SIEVELET_UNROLL
      for (int i = 0; i < Count; ++i) {
        const int32_t label = first + i < job_.class_count ? first + i : job_.class_count - 1;
        raw[i] = load_as(field.data, dtype, offset(NmsJob::scores, box, label));
      }
    };
    if (field.dtype == DType::float32) return read_all(DType::float32);
    if (field.dtype == DType::float16) return read_all(DType::float16);
    read_all(DType::bfloat16);
  }

  template <class T>
  SIEVELET_INLINE void write(NmsJob::Name name, int32_t i, int32_t j, T value) const {
    store_as(job_.fields[name].data, job_.fields[name].dtype, offset(name, i, j), value);
  }

  template <class T>
  SIEVELET_INLINE void write_exactly(NmsJob::Name name, int32_t i, int32_t j, T value) const {
    if (job_.has(name)) static_cast<T*>(job_.fields[name].data)[offset(name, i, j)] = value;
  }

  template <class Real>
  SIEVELET_INLINE void write_result(int32_t slot, int32_t index, int32_t label,
                                    const Box<Real>& box, float score) const {
    write_exactly<int64_t>(NmsJob::out_indices, slot, 0, index);
    write_exactly<int64_t>(NmsJob::out_classes, slot, 0, label);
    write_exactly(NmsJob::out_scores, slot, 0, score);
    if (!job_.has(NmsJob::out_boxes)) return;
    write_exactly(NmsJob::out_boxes, slot, 0, float(box.left));
    write_exactly(NmsJob::out_boxes, slot, 1, float(box.top));
    write_exactly(NmsJob::out_boxes, slot, 2, float(box.right));
    write_exactly(NmsJob::out_boxes, slot, 3, float(box.bottom));
  }

  [[nodiscard]] SIEVELET_INLINE int32_t box_of(const Key& key) const {
    return static_cast<int32_t>(job_.labels() == 1 ? key.index : key.index / job_.labels());
  }

  /// Classes that come as floats are truncated; NaN, and any past 2^62, are class 0.
  [[nodiscard]] SIEVELET_INLINE int64_t class_of(int32_t box, const Key& key) const {
    if (!job_.has(NmsJob::classes)) return key.label;
    if (job_.fields[NmsJob::classes].dtype == DType::int64) {
      return read<int64_t>(NmsJob::classes, box);
    }
    const auto label = read<double>(NmsJob::classes, box);
    return __builtin_fabs(label) <= 0x1p62 ? static_cast<int64_t>(label) : 0;
  }

  [[nodiscard]] SIEVELET_INLINE int64_t group_of(int32_t box, const Key& key) const {
    const int64_t group = job_.by_class ? class_of(box, key) : 0;
    return job_.by_level ? group * job_.level_count + job_.level_of(box) : group;
  }

  template <class Real>
  [[nodiscard]] SIEVELET_INLINE bool is_large_enough(Real width, Real height) const {
    return !job_.drops_small || (width >= job_.min_size && height >= job_.min_size);
  }

  [[nodiscard]] SIEVELET_INLINE bool is_background(int64_t label) const {
    return job_.has_background && label == job_.background;
  }

  [[nodiscard]] SIEVELET_INLINE float activated(float score, int32_t box,
                                                const Summary& summary) const {
    const auto sigmoid = [](float logit) { return 1 / (1 + expf(-logit)); };
    if (job_.activation == ScoreActivation::sigmoid) score = sigmoid(score);
    if (job_.activation == ScoreActivation::softmax) {
      score = expf(score - summary.largest) / summary.total;
    }
    if (!job_.has(NmsJob::objectness)) return score;
    const auto objectness = read<float>(NmsJob::objectness, box);
    return score * (job_.activation == ScoreActivation::none ? objectness : sigmoid(objectness));
  }

  /// A box's edges along x (axis 0) or y, from its two numbers for that axis.
  template <class Real>
  SIEVELET_INLINE void decode_axis(int32_t box, int axis, Real first, Real second, Real& low,
                                   Real& high) const {
    BoxFormat format = job_.box_format;
    if (job_.has(NmsJob::anchors)) {
      constexpr float most_growth = 4.1351666F;  // ln(1000 / 16), as in Detectron
      const auto start = read<Real>(NmsJob::anchors, box, axis);
      const Real size = read<Real>(NmsJob::anchors, box, axis + 2) - start;
      const auto growth = static_cast<float>(second / job_.box_weights[axis + 2]);
      first = first / job_.box_weights[axis] * size + (start + size / 2);
      second = expf(growth > most_growth ? most_growth : growth) * size;
      format = BoxFormat::cxcywh;
    }
    const bool swapped = job_.dialect == Dialect::onnx && second < first;
    switch (format) {
      case BoxFormat::xyxy: low = swapped ? second : first, high = swapped ? first : second; break;
      case BoxFormat::xywh: low = first, high = first + second; break;
      default: low = first - second / 2, high = first + second / 2;
    }
    if (!job_.clips) return;
    const Real limit = job_.has(NmsJob::image_sizes) ? read<Real>(NmsJob::image_sizes, 1 - axis)
                                                     : job_.image_size[1 - axis];
    low = low < 0 ? 0 : low > limit ? limit : low;
    high = high < 0 ? 0 : high > limit ? limit : high;
  }

  const NmsJob& job_;
  const int64_t* starts_;
};

}  // namespace sievelet
