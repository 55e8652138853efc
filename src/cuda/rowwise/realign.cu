// Copies rows that start anywhere to rows that start at multiples of 16 bytes, as the products need
// them. A thread reads the two aligned chunks that its 16 bytes lie in, and shifts them.
#include "cuda/common/launch.hpp"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/realign.hpp"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;
constexpr int turns = 4;

struct Rows {
  const uint8_t* from;
  const uint8_t* end;  ///< of the last row
  uint8_t* to;
  int64_t from_pitch;
  int64_t to_pitch;
  uint32_t row_bytes;
  uint32_t row_chunks;
  uint32_t chunks;
};

/// The 16 bytes that start `skipped` bytes into `low`.
SIEVELET_DEVICE uint4 shifted(uint4 low, uint4 high, uint32_t skipped) {
  uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (skipped & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (skipped & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], skipped * 8); };
  return {word(0), word(1), word(2), word(3)};
}

__global__ void __launch_bounds__(threads) realign_kernel(const Rows rows) {
  struct {
    const uint8_t* from;
    uint8_t* to;
    uint32_t bytes;
    uint4 low, high;
    bool is_loaded;
  } chunks[turns];
  begin_pass();
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    auto& chunk = chunks[turn];
    const uint32_t index = (blockIdx.x * turns + turn) * threads + threadIdx.x;
    const uint32_t row = index / rows.row_chunks;
    const uint32_t along = (index - row * rows.row_chunks) * 16;
    chunk.from = in_global(rows.from) + row * rows.from_pitch + along;
    chunk.to = in_global(rows.to) + row * rows.to_pitch + along;
    chunk.bytes = index < rows.chunks ? min(rows.row_bytes - along, 16U) : 0;
    const uint8_t* start = chunk.from - reinterpret_cast<uintptr_t>(chunk.from) % 16;
    chunk.is_loaded = chunk.bytes > 0 && start >= rows.from && start + 32 <= rows.end;
    // Streaming loads leave the L2 to the copy, which the next kernel reads.
    chunk.low = chunk.is_loaded ? __ldcs(reinterpret_cast<const uint4*>(start)) : uint4{};
    chunk.high = chunk.is_loaded ? __ldcs(reinterpret_cast<const uint4*>(start) + 1) : uint4{};
  }
#pragma unroll
  for (const auto& chunk : chunks) {
    const uint4 moved =
        shifted(chunk.low, chunk.high, reinterpret_cast<uintptr_t>(chunk.from) % 16);
    if (!chunk.is_loaded) {  // at the ends of the array
#pragma unroll 1
      for (uint32_t i = 0; i < chunk.bytes; ++i) chunk.to[i] = chunk.from[i];
    } else if (chunk.bytes == 16) {
      *reinterpret_cast<uint4*>(chunk.to) = moved;
    } else {
      const uint32_t words[4] = {moved.x, moved.y, moved.z, moved.w};
#pragma unroll
      for (int i = 0; i < 15; ++i) {
        if (i < chunk.bytes) chunk.to[i] = uint8_t(words[i / 4] >> i % 4 * 8);
      }
    }
  }
}

bool only_copies(const Program& program) {
  const Instruction& first = program.instructions[0];
  const Source& from = program.sources[0];
  return program.instruction_count == 1 && first.op == Op::assign && first.load == Load::set &&
         first.a == 0 && first.b == 1 && from.data != nullptr && from.dtype == program.out.dtype &&
         from.column_stride == 1 && program.out.column_stride == 1 &&
         from.carries + program.out.carries == 0 && from.row_stride >= 0;
}

}  // namespace

bool realign_rows(const Context& context, const Program& program) {
  if (!only_copies(program)) return false;
  const int size = size_of(program.out.dtype);
  const auto* from = static_cast<const uint8_t*>(program.sources[0].data);
  auto* to = static_cast<uint8_t*>(program.out.data);
  const int64_t from_pitch = program.sources[0].row_stride * size;
  const int64_t to_pitch = program.out.row_stride * size;
  const int64_t row_bytes = int64_t{program.columns} * size;
  const int64_t row_chunks = ceil_div(row_bytes, 16);
  const int64_t chunks = row_chunks * program.rows;
  if ((reinterpret_cast<int64_t>(to) | to_pitch) % 16 != 0 || chunks == 0 || chunks > INT32_MAX ||
      row_bytes > INT32_MAX) {
    return false;
  }
  const uint8_t* end = from + (program.rows - 1) * from_pitch + row_bytes;
  launch<realign_kernel>(context, {ceil_div(chunks, threads * turns), threads},
                         Rows{from, end, to, from_pitch, to_pitch, uint32_t(row_bytes),
                              uint32_t(row_chunks), uint32_t(chunks)});
  return true;
}

}  // namespace sievelet::cuda
