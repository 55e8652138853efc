// Unstructured and float32 weights whose rows are too few or too uneven for a warp each.
//
// A block takes some rows, and one cache line of tokens, so that the L1 serves most of x. It cuts
// the rows into runs of eight entries, and each team of eight lanes multiplies equally many runs.
// The teams' sums for a row are then added in a fixed order.
#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {
namespace {

using balanced::team_size;

constexpr int threads = balanced::teams * team_size;
static_assert(threads > balanced::most_rows);

/// A block's rows, in its shared memory.
struct Rows {
  int32_t features[balanced::most_rows];
  uint2 entries[balanced::most_rows];  ///< where each row's begin and end
  int32_t first_run[balanced::most_rows + 1];
};

/// Rows are dealt to the blocks back and forth, from the longest on. This one may not exist.
SIEVELET_DEVICE int64_t place_of(const Plan& plan, const SparseTile& tile, int row) {
  const int turn = row % 2 == 0 ? tile.across : plan.feature_tiles - 1 - tile.across;
  return int64_t{row} * plan.feature_tiles + turn;
}

SIEVELET_DEVICE void list_rows(Rows& rows, const Product& product, const SparseTile& tile) {
  using Scan = cub::BlockScan<int, threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  const Layout& layout = product.layout;
  const int row = threadIdx.x;
  const int count = product.plan.tile_features;
  const int64_t place = place_of(product.plan, tile, row);
  int feature = layout.features;
  uint2 entries = {};
  if (row < count && place < layout.features) {
    feature = weight_array<int32_t>(product, layout.strips().order)[place];
    const int64_t* offsets = weight_array<int64_t>(product, layout.strips().offsets) + feature;
    entries = {uint32_t(offsets[0]), uint32_t(offsets[1])};
  }
  int first_run;
  Scan(scan).ExclusiveSum(ceil_div(int(entries.y - entries.x), team_size), first_run);
  if (row < count) rows.features[row] = feature, rows.entries[row] = entries;
  if (row <= count) rows.first_run[row] = first_run;
  __syncthreads();
}

/// One of the block's runs. Past the last there are empty ones, in a row of their own.
class Run {
 public:
  SIEVELET_DEVICE Run(const Rows& rows, int count, int number) : rows_(&rows), count_(count) {
    for (int step = balanced::most_rows; step > 0; step /= 2) {
      if (row + step <= count && rows.first_run[row + step] <= number) row += step;
    }
    enter_row();
    if (row < count) first += (number - rows.first_run[row]) * team_size;
  }

  SIEVELET_DEVICE void advance() {
    first += team_size;
    while (first >= end && row < count_) ++row, enter_row();
  }

  int row = 0;
  uint32_t first;  ///< entry
  uint32_t end;    ///< of the row

 private:
  SIEVELET_DEVICE void enter_row() {
    const uint2 entries = row < count_ ? rows_->entries[row] : uint2{};
    first = entries.x, end = entries.y;
  }

  const Rows* rows_;
  int count_;
};

/// A team's way through its runs. Each lane reads one entry of a run, and has 16 bytes of tokens.
template <DType X, class Index>
class Team {
 public:
  static constexpr int tokens = 16 / size_of(X);

  SIEVELET_DEVICE Team(const Product& product, const SparseTile& tile)
      : product_(product), x_(tokens_of(product.x, tile)) {}

  /// Leaves its sums for row r in slot `r + team`, which no other team and row share.
  SIEVELET_DEVICE void multiply(const Rows& rows, int share, float* slots) {
    const int team = threadIdx.x / team_size;
    const int count = product_.plan.tile_features;
    Run next(rows, count, team * share);
    Entry entry = entry_in(next);
    ask_for(Run(rows, count, team * share + 2 * member() + 1));
    wait_for_previous_kernel();
#pragma unroll 1
    for (int left = share; left > 0; --left) {
      const Run run = next;
      next.advance();
      const Entry mine = entry;
      entry = entry_in(next);
      add(mine, int(run.end - run.first));
      if (run.row < count && (next.row != run.row || left == 1)) {
        hand_over(slots + ((run.row + team) * team_size + member()) * tokens);
      }
    }
  }

 private:
  using Value = Unsigned<size_of(X)>;
  struct Entry {
    uint32_t column = 0;
    uint32_t value = 0;
  };

  static SIEVELET_DEVICE int member() { return threadIdx.x % team_size; }

  /// Sums past the last token are never stored, so any tokens will do for them.
  static SIEVELET_DEVICE const float4* tokens_of(const Activations& x, const SparseTile& tile) {
    const int token = tile.token + member() * tokens;
    const float4* start = reinterpret_cast<const float4*>(x.data + tile.matrix * x.matrix_bytes) +
                          (token < x.columns ? token : tile.token) / tokens;
    asm("" : "+l"(start));  // or each load adds up its parts again
    return start;
  }

  [[nodiscard]] SIEVELET_DEVICE const Index* columns() const {
    return weight_array<Index>(product_, product_.layout.strips().indices);
  }
  [[nodiscard]] SIEVELET_DEVICE const Value* values() const {
    return weight_array<Value>(product_, product_.layout.values);
  }

  [[nodiscard]] SIEVELET_DEVICE Entry entry_in(const Run& run) const {
    const uint32_t entry = run.first + member();
    return entry < run.end ? Entry{uint32_t(columns()[entry]), values()[entry]} : Entry{};
  }

  SIEVELET_DEVICE void ask_for(const Run& run) const {
    if (run.first >= run.end) return;
    prefetch_sector(columns() + run.first);
    prefetch_sector(values() + run.first);
  }

  /// Only the first `count` members have an entry.
  SIEVELET_DEVICE void add(Entry mine, int count) {
    const uint32_t start = mine.column * uint32_t(product_.x.row_bytes / 16);
    float4 lines[team_size];
#pragma unroll
    for (int i = 0; i < team_size; ++i) {
      lines[i] = *in_global(x_ + __shfl_sync(all_lanes, start, i, team_size));
    }
    const float my_weight = X == DType::float32   ? __uint_as_float(mine.value)
                            : X == DType::float16 ? from_float16(uint16_t(mine.value))
                                                  : from_bfloat16(uint16_t(mine.value));
#pragma unroll
    for (int i = 0; i < team_size; ++i) {
      const float weight = __shfl_sync(all_lanes, my_weight, i, team_size);
      Piece x = {lines[i].x, lines[i].y, lines[i].z, lines[i].w};
      decode<X>(x);
#pragma unroll
      for (int j = 0; j < tokens; ++j) {
        pin(reinterpret_cast<uint32_t&>(x[j]));  // or a branch would hold up the load
        if (i < count) sums_[j] = fused(weight, x[j], sums_[j]);
      }
    }
  }

  SIEVELET_DEVICE void hand_over(float* to) {
#pragma unroll
    for (int i = 0; i < tokens; i += 4) {
      reinterpret_cast<float4&>(to[i]) = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
    }
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  const Product& product_;
  const float4* x_;
  float sums_[tokens] = {};
};

SIEVELET_DEVICE void finish_rows(const Product& product, const Program& program,
                                 const SparseTile& tile, const Rows& rows, int share,
                                 const float* slots) {
  const int tokens = product.plan.tile_tokens;
  const int shift = __ffs(tokens / piece) - 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < product.plan.tile_features << shift; i += threads) {
    const int row = i >> shift;
    if (rows.features[row] == product.layout.features) continue;
    const int token = i * piece & (tokens - 1);
    const int begin = rows.first_run[row];
    const int end = rows.first_run[row + 1];
    const int first_team = begin / share;
    const int teams = begin == end ? 0 : (end - 1) / share + 1 - first_team;
    const float* sums = slots + (row + first_team) * tokens + token;
    const int at = tile.matrix * product.layout.features + rows.features[row];
    finish<1>(program, {at, 1, at + 1, tile.token + token}, [&](int, Piece& values) {
      add_up_pieces(values, teams, false, [&](int team, int half) {
        return reinterpret_cast<const float4*>(sums + team * tokens)[half];
      });
    });
  }
}

__global__ void __launch_bounds__(threads, balanced::resident_blocks)
    csr_balanced_kernel(const __grid_constant__ Product product,
                        const __grid_constant__ Program program) {
  __shared__ Rows rows;
  const SparseTile tile(product, blockIdx.x);
  let_next_kernel_start();
  list_rows(rows, product, tile);
  const int runs = rows.first_run[product.plan.tile_features];
  const int share = max(1, ceil_div(runs, balanced::teams));
  auto* slots = reinterpret_cast<float*>(shared_memory());
  with_dtype<DType::float32, DType::float16, DType::bfloat16>(product.x.dtype, [&](auto x_type) {
    constexpr DType type = decltype(x_type)::value;
    if (product.layout.short_indices()) {
      return Team<type, uint16_t>(product, tile).multiply(rows, share, slots);
    }
    Team<type, int32_t>(product, tile).multiply(rows, share, slots);
  });
  __syncthreads();
  finish_rows(product, program, tile, rows, share, slots);
}

}  // namespace

void csr_balanced(const Context& context, const Product& product, const Program& program) {
  launch<csr_balanced_kernel>(context, {product.plan.blocks, threads, product.plan.shared_bytes},
                              product, program);
}

}  // namespace sievelet::cuda
