#pragma once

#include <cstddef>
#include <cstring>

#include "core/program.hpp"
#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// A program as a kernel's argument. Each KB of those costs the host 0.3 µs, so a kernel that takes
/// the fused epilogue gets only what that reads.
template <bool Short>
class ProgramArgument {
 public:
  explicit ProgramArgument(const Program& program) { std::memcpy(bytes_, &program, sizeof bytes_); }

  [[nodiscard]] SIEVELET_DEVICE const Program& operator*() const {
    return *reinterpret_cast<const Program*>(bytes_);
  }

 private:
  alignas(Program)
      std::byte bytes_[Short ? offsetof(Program, sources) + sizeof(Source) : sizeof(Program)];
};

}  // namespace sievelet::cuda
