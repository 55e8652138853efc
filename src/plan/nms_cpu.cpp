#include "plan/nms_cpu.hpp"

#include <algorithm>
#include <bit>

#include "core/workspace.hpp"

namespace sievelet {

CpuNmsScratch::CpuNmsScratch(const CpuNmsSize& size) {
  Regions regions;
  counts = regions.reserve(size.lists, sizeof(int32_t));
  keys = regions.reserve(size.candidates, sizeof(Key));
  candidates =
      regions.reserve(size.soft ? size.candidates : std::min<int64_t>(size.candidates, nms_wave),
                      size.is_double ? sizeof(Candidate<double>) : sizeof(Candidate<float>));
  if (size.soft) {
    scores = regions.reserve(size.candidates, sizeof(float));
  } else {
    spare_keys = regions.reserve(size.candidates, sizeof(Key));
    const auto worthwhile = std::bit_floor(static_cast<uint64_t>(size.candidates / 128));
    if (size.has_groups)
      buckets = static_cast<int>(std::clamp<uint64_t>(worthwhile, 1, most_nms_buckets));
    // The last wave may keep more than `max_out`, and each bucket may have a block that is not
    // full.
    const int64_t kept = std::min(size.candidates, size.max_out + nms_wave);
    const int64_t count = kept / KeptBlock<float>::size + buckets;
    blocks = regions.reserve(count,
                             size.is_double ? sizeof(KeptBlock<double>) : sizeof(KeptBlock<float>));
    next_blocks = regions.reserve(count, sizeof(int32_t));
  }
  bytes = regions.bytes();
}

}  // namespace sievelet
