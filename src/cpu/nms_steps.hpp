// The steps of the CPU's NMS that have files of their own.
#pragma once

#include <span>

#include "plan/nms_cpu.hpp"

namespace sievelet::cpu {

/// One image's work, and what it may use.
struct NmsTask {
  const NmsJob& job;
  const int64_t* starts;  ///< of the image's part of each field
  const CpuNmsScratch& layout;
  std::byte* scratch;
  int threads;

  [[nodiscard]] NmsImage image() const { return {job, starts}; }
};

/// 32 bits for a group. Multiplying by the golden ratio spreads any run of evenly spaced ones.
inline uint32_t spread_group(int64_t group) {
  return static_cast<uint64_t>(group) * 0x9E3779B97F4A7C15 >> 32;
}

/// The keys that take part, in any order.
std::span<Key> collect_keys(const NmsTask& task);

/// Sorts the best first. `spare` has room for as many keys.
void sort_keys(std::span<Key> keys, Key* spare);

/// Writes the boxes that greedy NMS keeps, and returns their number.
int32_t suppress_greedily(const NmsTask& task, std::span<Key> keys);

/// Likewise for Soft-NMS.
int32_t suppress_softly(const NmsTask& task, std::span<Key> keys);

}  // namespace sievelet::cpu
