#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/nms_steps.hpp"

namespace sievelet::cpu {

void sort_keys(std::span<Key> keys, Key* spare) {
  if (keys.size() < 64) return std::sort(keys.begin(), keys.end());
  // Two radix passes on the leading bits in which the orders differ leave few keys to compare.
  uint64_t least = UINT64_MAX;
  uint64_t most = 0;
  for (const Key& key : keys) least = std::min(least, key.order), most = std::max(most, key.order);
  constexpr int most_bits = 11;
  const int bits = std::min<int>(most_bits, std::bit_width(keys.size()) / 2 + 4);
  const int shift = std::max<int>(0, static_cast<int>(std::bit_width(most - least)) - 2 * bits);
  const auto lead = [=](const Key& key) { return (key.order - least) >> shift; };
  const uint32_t digits = 1U << bits;
  uint32_t places[2][1 << most_bits];
  for (uint32_t* counts : places) std::fill_n(counts, digits, 0);
  for (const Key& key : keys) ++places[0][lead(key) & (digits - 1)], ++places[1][lead(key) >> bits];
  for (uint32_t* counts : places) std::exclusive_scan(counts, counts + digits, counts, 0U);
  for (const Key& key : keys) spare[places[0][lead(key) & (digits - 1)]++] = key;
  for (const Key& key : std::span(spare, keys.size())) keys[places[1][lead(key) >> bits]++] = key;
  for (auto first = keys.begin(), end = first; first != keys.end(); first = end) {
    while (++end != keys.end() && lead(*end) == lead(*first)) {
    }
    if (std::is_sorted(first, end)) continue;
    // Without a shift, the keys of a run differ only in their indices.
    shift > 0 ? sort_keys({first, end}, spare) : std::sort(first, end);
  }
}

}  // namespace sievelet::cpu
