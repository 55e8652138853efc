// Most of a detector's scores are far below the threshold. A thread looks at 16 bytes of raw scores
// at once, and only those that may pass are activated one by one.
#pragma once

#include "cuda/nms/team.cuh"

namespace sievelet::cuda {

/// An image's candidates in the order of their scores in memory, cut into units for the threads.
/// Where raw scores cannot be screened, a unit is one candidate.
class Screen {
 public:
  SIEVELET_DEVICE Screen(const NmsJob& job, const NmsImage& image)
      : dtype_(job.fields[NmsJob::scores].dtype), floor_(floor_of(job)) {
    const int64_t* strides = job.fields[NmsJob::scores].strides;
    const int boxes = image.box_count();
    along_boxes_ = job.labels() == 1 || strides[0] < strides[1];
    inner_ = along_boxes_ ? boxes : job.labels();
    count_ = boxes * job.labels();
    const bool has_no_gaps = strides[along_boxes_ ? 0 : 1] == 1 &&
                             (job.labels() == 1 || strides[along_boxes_] == inner_);
    if (!has_no_gaps || !(floor_ > -infinity) || count_ < least_screened) return;
    const int bytes = is_half(dtype_) ? 2 : 4;
    const auto start = reinterpret_cast<uintptr_t>(job.fields[NmsJob::scores].data) +
                       image.start(NmsJob::scores) * bytes;
    vectors_ = reinterpret_cast<const uint4*>(start / 16 * 16);
    width_ = 16 / bytes;
    lead_ = start % 16 / bytes;
  }

  [[nodiscard]] SIEVELET_DEVICE int units() const { return ceil_div(lead_ + count_, width_); }

  /// A bit for each of a unit's candidates that may take part.
  [[nodiscard]] SIEVELET_DEVICE uint32_t passing(int unit) const {
    const int first = unit * width_ - lead_;
    if (first >= count_) return 0;
    if (width_ == 1 || first < 0 || first + width_ > count_) {
      return ((1U << min(width_, count_ - first)) - 1) & ~0U << max(0, -first);
    }
    const uint4 vector = __ldg(vectors_ + unit);
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    const auto bits = [&](DType dtype, int count) {
      uint32_t mask = 0;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const uint16_t half = words[i / 2] >> i % 2 * 16;
        const float raw = dtype == DType::float32   ? __uint_as_float(words[i % 4])
                          : dtype == DType::float16 ? from_float16(half)
                                                    : from_bfloat16(half);
        if (raw > floor_) mask |= 1U << i;
      }
      return mask;
    };
    if (dtype_ == DType::float32) return bits(DType::float32, 4);
    return dtype_ == DType::float16 ? bits(DType::float16, 8) : bits(DType::bfloat16, 8);
  }

  struct Place {
    int index;
    int box;
    int choice;
  };

  [[nodiscard]] SIEVELET_DEVICE Place place_of(int unit, int bit) const {
    const int index = unit * width_ - lead_ + bit;
    const int outer = static_cast<uint32_t>(index) / inner_;
    const int inner = index - outer * inner_;
    return {index, along_boxes_ ? inner : outer, along_boxes_ ? outer : inner};
  }

 private:
  /// With fewer scores, it is quicker to give each thread its own.
  static constexpr int least_screened = 1 << 17;

  /// A raw score up to this cannot pass the threshold, with room for rounding.
  static SIEVELET_DEVICE float floor_of(const NmsJob& job) {
    const auto threshold = static_cast<float>(job.score_threshold);
    if (!job.filters_scores || job.summarizes() || !job.has(NmsJob::scores) ||
        job.fields[NmsJob::scores].dtype == DType::float64) {
      return -infinity;
    }
    if (job.activation == ScoreActivation::none) {
      return job.has(NmsJob::objectness) ? -infinity : threshold;
    }
    const float least = 0.999F * fminf(threshold, 1);
    return least > 1e-30F ? __logf(least / (1 - least)) : -infinity;
  }

  DType dtype_;
  float floor_;
  bool along_boxes_;
  uint32_t inner_;
  int count_;
  const uint4* vectors_ = nullptr;
  int width_ = 1;
  int lead_ = 0;  ///< the elements of the first vector that lie before the image's scores
};

}  // namespace sievelet::cuda
