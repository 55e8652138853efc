// A vector comparison's result as an integer.
#if defined(SIEVELET_CPU_MASKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SIEVELET_CPU_MASKS_INL_H
#undef SIEVELET_CPU_MASKS_INL_H
#else
#define SIEVELET_CPU_MASKS_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// A bit for each of at most 16 lanes.
template <class Tag>
HWY_INLINE uint32_t bits_of(Tag tag, hn::Mask<Tag> mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(tag, mask, bytes);
  return bytes[0] | uint32_t{bytes[1]} << 8;
}

}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
