// The tokens of a block of the fast row kernel in shared memory, on their way to a feature-major
// array. Each feature gets one or two runs of 16 bytes from it, and two make a sector.
#pragma once

#include "cuda/rowwise/resident_arguments.cuh"

namespace sievelet::cuda {

/// For elements of `Size` bytes.
template <int Size>
class TokenTile {
 public:
  static constexpr int run_tokens = 16 / Size;

  SIEVELET_DEVICE explicit TokenTile(const ResidentArguments& job) : job_(job) {}

  [[nodiscard]] SIEVELET_DEVICE uint32_t at(int token, int column) const {
    return shared_address(shared_memory()) + job_.tile_start + token * job_.tile_pitch +
           token / run_tokens * second_run_shift + column * Size;
  }

  /// For the whole block, once it has written `tokens` rows here, from `first` on.
  SIEVELET_DEVICE void write_out(RowIndex first, int tokens) const {
    constexpr int word_columns = 4 / Size;
    const int shift = tokens > run_tokens ? 1 : 0;
    __syncthreads();
    for (int unit = threadIdx.x; unit < job_.columns / word_columns << shift; unit += blockDim.x) {
      const int token = (unit & shift) * run_tokens;
      const int column = (unit >> shift) * word_columns;
      uint8_t* to = job_.values.at({first.batch, first.row + token}, column, job_.feature_bytes);
      if (token + run_tokens <= tokens) {
        transpose(at(token, column), to);
        continue;
      }
#pragma unroll 1
      for (int byte = 0; byte < (tokens - token) * 4; ++byte) {
        const int64_t offset =
            int64_t{byte % 4 / Size} * job_.feature_bytes + byte / 4 * Size + byte % Size;
        in_global(to)[offset] = read_byte(at(token + byte / 4, column) + byte % 4);
      }
    }
  }

 private:
  /// From one word of each token of a run, to that run of each of the word's features.
  SIEVELET_DEVICE void transpose(uint32_t from, uint8_t* to) const {
    uint32_t runs[4 / Size][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto token = [&](int which) {
        return read_word(from + (4 / Size * i + which) * job_.tile_pitch);
      };
      const auto interleave_halves = [&](int feature, uint32_t low, uint32_t high) {
        runs[feature][i] = __byte_perm(low, high, 0x5410);
        runs[feature + 1][i] = __byte_perm(low, high, 0x7632);
      };
      const uint32_t a = token(0);
      const uint32_t b = token(1);
      if constexpr (Size == 2) {
        interleave_halves(0, a, b);
      } else {
        const uint32_t c = token(2);
        const uint32_t d = token(3);
        interleave_halves(0, __byte_perm(a, b, 0x5140), __byte_perm(c, d, 0x5140));
        interleave_halves(2, __byte_perm(a, b, 0x7362), __byte_perm(c, d, 0x7362));
      }
    }
#pragma unroll
    for (const auto& run : runs) {
      *reinterpret_cast<uint4*>(in_global(to)) = {run[0], run[1], run[2], run[3]};
      to += job_.feature_bytes;
    }
  }

  const ResidentArguments& job_;
};

}  // namespace sievelet::cuda
