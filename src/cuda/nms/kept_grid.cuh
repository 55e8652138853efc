// Kept boxes binned by size and position, so that a candidate meets only its neighbours.
//
// An IoU above t needs the two widths to be within a factor of t, and the centres to be closer than
// (1 - t) times their mean; heights likewise. So along each axis a box has a level, the binary
// exponent of its length, and a cell on a scale that suits that level. A hash of these names the
// bin, and a collision only costs a test. Each bin's boxes lie side by side, so that a warp reads
// many at once. The team sorts them afresh as it keeps more.
#pragma once

#include "cuda/nms/team.cuh"

namespace sievelet::cuda {

template <class Real>
class KeptGrid {
 public:
  /// Below these thresholds an axis has more cells to visit than a warp has lanes, and above them
  /// a bin may hold thousands of boxes.
  static SIEVELET_DEVICE bool suits(const NmsJob& job, const NmsPlan& plan) {
    return plan.has_bins && job.iou_threshold > 0.1999 && job.iou_threshold <= 0.9501;
  }

  /// False where the bounds above may not survive rounding.
  static SIEVELET_DEVICE bool can_place(const Core& core, const Box<Real>& box) {
    constexpr double most_lengths = 1 << 30;
    const auto fits = [](double low, double length) {
      return length > 1e-100 && length < 1e100 && fabs(low) < most_lengths * length;
    };
    return !isinf(core.left) && fits(box.left, double{box.right} - box.left) &&
           fits(box.top, double{box.bottom} - box.top);
  }

  /// For the first `count` kept boxes.
  SIEVELET_DEVICE KeptGrid(const Team& team, const NmsJob& job, int count)
      : bins_(team.array<NmsBin>(team.plan.bins)),
        binned_(team.array<Candidate<Real>>(team.plan.binned_candidates)),
        count_(count),
        mask_(mask_for(count)),
        threshold_(0.98 * job.iou_threshold),
        cells_per_length_(1 / (1 - threshold_)) {}

  /// A counting sort, by the whole team. It sets `Team::unbinned` if a box has no place.
  SIEVELET_DEVICE void build(Team& team, const Core* cores, const Candidate<Real>* kept) const {
    int32_t* counters = team.counters();
    for (uint32_t bin = team.thread(); bin <= mask_; bin += team.threads()) bins_[bin] = {};
    if (team.thread() == 0) counters[Team::unbinned] = counters[Team::binned] = 0;
    team.synchronize();
#pragma unroll 1
    for (bool places = false;; places = true) {
      for (int at = team.thread(); at < count_; at += team.threads()) {
        if (isnan(cores[at].left)) continue;
        if (!can_place(cores[at], kept[at].box)) {
          counters[Team::unbinned] = 1;
          continue;
        }
        const Candidate<Real> candidate = kept[at];
        NmsBin& bin = bins_[bin_of(candidate)];
        const int end = atomicAdd(places ? &bin.end : &bin.count, 1);
        if (places) binned_[end] = candidate;
      }
      team.synchronize();
      if (places) return;
      // Bins may lie in any order, so each warp claims a stretch for its own.
      for (uint32_t bin = team.thread(); bin <= mask_; bin += team.threads()) {
        const int count = bins_[bin].count;
        const int end = running_sum(count);
        const int first = lane_index() == 31 ? atomicAdd(counters + Team::binned, end) : 0;
        bins_[bin].end = __shfl_sync(all_lanes, first, 31) + end - count;
      }
      team.synchronize();
    }
  }

  /// For a whole warp. Its lanes find 32 bins at a time, and then share out the boxes in them.
  [[nodiscard]] SIEVELET_DEVICE bool suppresses(const NmsImage& image,
                                                const Candidate<Real>& candidate) const {
    constexpr int batch = 2;  // loads in flight
    const Cells xs = cells_near(candidate.box.left, candidate.box.right);
    const Cells ys = cells_near(candidate.box.top, candidate.box.bottom);
    for (int first = 0; first < xs.count * ys.count; first += 32) {
      const int pair = first + lane_index();
      const uint32_t x = __shfl_sync(all_lanes, xs.own, pair % xs.count);
      const uint32_t y = __shfl_sync(all_lanes, ys.own, pair / xs.count);
      const NmsBin bin =
          pair < xs.count * ys.count ? bins_[bin_of(x, y, candidate.group)] : NmsBin{};
      const int end = running_sum(bin.count);
      const int total = __shfl_sync(all_lanes, end, 31);
      for (int start = 0; start < total; start += 32 * batch) {
        Candidate<Real> others[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const int wanted = min(start + 32 * i + lane_index(), total - 1);
          const int shift = __shfl_sync(all_lanes, bin.end - end, first_lane_above(end, wanted));
          others[i] = binned_[wanted + shift];
        }
        bool hit = false;
#pragma unroll
        for (int i = 0; i < batch; ++i) hit |= image.suppresses(others[i], candidate);
        if (__any_sync(all_lanes, hit)) return true;
      }
    }
    return false;
  }

 private:
  /// The cells along one axis in which a suppressor may lie, one for each lane.
  struct Cells {
    int count = 0;
    uint32_t own = 0;
  };

  /// There is a bin for every one or two boxes.
  static SIEVELET_DEVICE uint32_t mask_for(int count) { return (1U << (31 - __clz(count))) - 1; }

  /// Of the lanes up to and with this one.
  static SIEVELET_DEVICE int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(all_lanes, value, distance);
      if (lane_index() >= distance) value += before;
    }
    return value;
  }

  static SIEVELET_DEVICE int first_lane_above(int rising, int wanted) {
    int lane = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (__shfl_sync(all_lanes, rising, lane + step - 1) <= wanted) lane += step;
    }
    return lane;
  }

  [[nodiscard]] SIEVELET_DEVICE Cells cells_near(double low, double high) const {
    const double length = high - low;
    const double centre = (low + high) / 2;
    const int last = level_of(length / threshold_);
    Cells cells;
    for (int level = level_of(length * threshold_); level <= last; ++level) {
      const double reach = (1 - threshold_) * (length + power_of_two(level + 1)) / 2;
      const int64_t first = cell_of(centre - reach, level);
      if (lane_index() >= cells.count) {
        cells.own = cell_name(level, first + lane_index() - cells.count);
      }
      cells.count += static_cast<int>(cell_of(centre + reach, level) - first) + 1;
    }
    return cells;
  }

  static SIEVELET_DEVICE int level_of(double length) {
    return (__double2hiint(length) >> 20) - 1023;
  }

  static SIEVELET_DEVICE double power_of_two(int exponent) {
    return __hiloint2double((exponent + 1023) << 20, 0);
  }

  [[nodiscard]] SIEVELET_DEVICE int64_t cell_of(double position, int level) const {
    return __double2ll_rd(position * cells_per_length_ * power_of_two(-level - 1));
  }

  static SIEVELET_DEVICE uint32_t cell_name(int level, int64_t cell) {
    return static_cast<uint32_t>(cell) * 64 + level;
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t bin_of(uint32_t x, uint32_t y, int64_t group) const {
    constexpr uint64_t golden = 0x9E3779B97F4A7C15;
    uint64_t mixed = (uint64_t{x} << 32 | y) * golden + group;
    mixed = (mixed ^ mixed >> 32) * golden;
    return static_cast<uint32_t>(mixed >> 32) & mask_;
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t bin_of(const Candidate<Real>& kept) const {
    const auto own_cell = [&](double low, double high) {
      const int level = level_of(high - low);
      return cell_name(level, cell_of((low + high) / 2, level));
    };
    const Box<Real>& box = kept.box;
    return bin_of(own_cell(box.left, box.right), own_cell(box.top, box.bottom), kept.group);
  }

  NmsBin* bins_;
  Candidate<Real>* binned_;
  int count_;
  uint32_t mask_;
  double threshold_;  ///< with room for rounding
  double cells_per_length_;
};

}  // namespace sievelet::cuda
