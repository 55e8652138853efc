// The end of a sparse kernel's fused epilogue. A warp's values get their activation and residual,
// are rounded, and go through shared memory to the result, in subtiles of 64 tokens. Bytes take
// that way as 16-bit values.
#pragma once

#include "cuda/common/requantize.cuh"
#include "cuda/sparse/sparse_tile.cuh"
#include "cuda/sparse/staged_subtile.cuh"

namespace sievelet::cuda {

/// Whether a matrix of the result's shape must be moved element by element. Only the rows of a
/// feature-major one can be so in a fused epilogue, as they are for most numbers of tokens.
SIEVELET_INLINE bool is_ragged(const Program& program, const Source& matrix) {
  return !matrix.aligned || program.columns % piece != 0;
}

/// The axis along which a warp's subtiles follow one another: all of a tile's tokens, or two runs
/// of features.
enum class Stacking { tokens, features };

/// One warp's part of a tile, as subtiles of `Features` features.
template <int Features, Stacking Along = Stacking::tokens>
struct WarpSubtiles {
  static constexpr int bytes = Features * subtile_tokens * 2;
  const Product& product;
  const Program& program;
  const SparseTile& tile;
  int feature;
  uint32_t staging;  ///< counted from the start of shared memory

  [[nodiscard]] SIEVELET_DEVICE int parts() const {
    return Along == Stacking::tokens ? product.plan.tile_tokens / subtile_tokens : 2;
  }

  [[nodiscard]] SIEVELET_DEVICE int first_feature(int part) const {
    return feature + (Along == Stacking::features ? part * Features : 0);
  }

  /// Counted from the tile's.
  static SIEVELET_DEVICE int first_token(int part) {
    return Along == Stacking::tokens ? part * subtile_tokens : 0;
  }

  /// Where `count` subtiles from `part` on lie in the result.
  [[nodiscard]] SIEVELET_DEVICE Patch place_of(int part, int count = 1) const {
    return tile.patch(product, first_feature(part),
                      Features * (Along == Stacking::features ? count : 1), first_token(part),
                      subtile_tokens * (Along == Stacking::tokens ? count : 1));
  }

  /// Calls `body` with those of `Count` subtiles that the tile has, and their places in the
  /// staging.
  template <int Count, class Body>
  SIEVELET_DEVICE void for_each_part(int first, uint32_t memory, Body body) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i == 0 || first + i < parts()) body(first + i, memory + i * bytes);
    }
  }

  template <int Size, class Body>
  SIEVELET_DEVICE void for_each_piece(const Source& matrix, int part, uint32_t memory,
                                      Body body) const {
    const Patch subtile = place_of(part);
    if (product.features_are_columns) {
      StagedSubtile<Features>{memory}.template for_each_piece<subtile_tokens, Size>(program, matrix,
                                                                                    subtile, body);
    } else {
      StagedSubtile<subtile_tokens>{memory}.template for_each_piece<Features, Size>(program, matrix,
                                                                                    subtile, body);
    }
  }

  /// Before the products: asks for what the epilogue will read, beyond its `WarpTerms`.
  template <bool Fused, class Store>
  SIEVELET_DEVICE void ask_for_operands(const Store& store) const {
    if (!(Fused ? program.fused.adds_residual : program.reads_arrays)) return;
    if (Fused && fetches_early<Store>()) {
      store.drain();
      fetch_residual(0, kept_in_register(store.memory + staging));
      if (parts() <= room()) return;
    }
    prefetch_operands(program, place_of(0, parts()));
  }

  /// Takes a thread's accumulators to the result. `head(part, values)` makes values of the
  /// accumulators of some subtiles, and `with_order(body)` calls `body` with their `PairOrder`.
  ///
  /// With two warps to a scheduler each branch costs as much as dozens of instructions, so short
  /// steps run on the whole tile at once. Long ones would outgrow the instruction cache that way,
  /// and go through the same instructions twice.
  template <int Count, class Store, class Head, class WithOrder>
  SIEVELET_DEVICE void run_fused(const uint32_t (&acc)[Count], const Store& store, Head head,
                                 WithOrder with_order) const {
    const Op activation = program.fused.activation;
    const auto take = [&]<int Taken>(float(&values)[Taken], int first) {
#pragma unroll
      for (int i = 0; i < Taken; ++i) values[i] = __uint_as_float(acc[first + i]);
    };
    if constexpr (Store::has_own_staging && Count > pass_values) {
      if ((activation == Op::none || activation == Op::relu) && !program.fused.quantizes &&
          product.plan.finishes_at_once) {
        float values[Count];
        take(values, 0);
        if (program.reads_arrays) head(0, values);
        if (activation == Op::relu) activate_common(Op::relu, values);
        return write(store, 0, values, with_order);
      }
    }
    float values[pass_values];
    take(values, 0);
#pragma unroll 1
    for (int part = 0;;) {
      if (program.reads_arrays) head(part, values);
      activate_common(activation, values);
      write(store, part, values, with_order);
      if (Count == pass_values || (part += pass_values / subtile_values) >= parts()) break;
      take(values, Count - pass_values);
    }
  }

  template <int Size>
  SIEVELET_DEVICE void store_by_lanes(int part, uint32_t memory) const {
    __syncwarp();
    uint4 pieces[bytes / 512];
    const auto for_each = [&](auto body) { for_each_piece<Size>(program.out, part, memory, body); };
    // All reads go first, so that they are in flight together.
    for_each([&](int i, uint32_t from, char*, bool) { pieces[i] = read_words(from); });
    for_each([&](int i, uint32_t, char* to, bool inside) {
      if (!inside) return;
      if constexpr (Size == 2) *reinterpret_cast<uint4*>(to) = pieces[i];
      if constexpr (Size == 1) {
        *reinterpret_cast<uint2*>(to) = {__byte_perm(pieces[i].x, pieces[i].y, 0x6420),
                                         __byte_perm(pieces[i].z, pieces[i].w, 0x6420)};
      }
    });
  }

 private:
  static constexpr int subtile_values = 2 * Features;  ///< of one thread
  static constexpr int pass_values = 64;

  /// Finishes the subtiles from `part` on. They fill the warp's staging in turn, and start over
  /// once all of them have left.
  template <int Count, class Store, class WithOrder>
  SIEVELET_DEVICE void write(const Store& store, int part, float (&values)[Count],
                             WithOrder with_order) const {
    constexpr int subtiles = Count / subtile_values;
    const int slot = part & (room() - 1);
    // Addresses hoisted out of a kernel's loop over its tiles would not fit beside its
    // accumulators.
    const uint32_t memory = kept_in_register(store.memory + staging + slot * bytes);
    if (slot == 0) store.drain();
    if (program.fused.adds_residual) {
      if (slot == 0 && !(part == 0 && fetches_early<Store>())) fetch_residual(part, memory);
      wait_for_copies<0>();
      __syncwarp();
      with_order([&](auto order) { add_residual(order, memory, values); });
      __syncwarp();
    }
    if (Count == pass_values && program.fused.quantizes) {
      requantize(program, values);
      with_order([&](auto order) {
        stage<subtiles>(order, memory, [&](int low, int high) {
          const uint32_t four = word(values[low / piece * piece + low / 4 % 2]);
          return __byte_perm(four, 0, 0x4040 | high % 4 << 8 | low % 4);
        });
      });
      if (is_ragged(program, program.out)) return store_ragged<uint8_t, subtiles>(part, memory);
      return for_each_part<subtiles>(part, memory,
                                     [&](int at, uint32_t from) { store_by_lanes<1>(at, from); });
    }
    with_order([&](auto order) {
      with_dtype<DType::float16, DType::bfloat16>(program.out.dtype, [&](auto to) {
        stage<subtiles>(order, memory, [&](int low, int high) {
          return encode_pair<decltype(to)::value>(values[low], values[high]);
        });
      });
    });
    if (is_ragged(program, program.out)) return store_ragged<uint16_t, subtiles>(part, memory);
    store.template write<subtiles>(*this, part, memory);
  }

  template <class Element, int Count>
  SIEVELET_DEVICE void store_ragged(int first_part, uint32_t memory) const {
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < min(Count, parts() - first_part); ++i) {
      move_elements<true, Element>(program, program.out, place_of(first_part + i),
                                   memory + i * bytes);
    }
  }

  /// `pair_of(low, high)` has the bits of two values, by their numbers.
  template <int Subtiles, class Order, class PairOf>
  static SIEVELET_DEVICE void stage(Order order, uint32_t memory, PairOf pair_of) {
#pragma unroll
    for (int subtile = 0; subtile < Subtiles; ++subtile) {
      uint32_t pairs[Features];
#pragma unroll
      for (int i = 0; i < Features; ++i) {
        const int pair = subtile * Features + i;
        pairs[i] = pair_of(Order::value_at(pair, 0), Order::value_at(pair, 1));
      }
      order.move(std::true_type(), pairs, memory, subtile);
    }
  }

  template <int Count, class Order>
  SIEVELET_DEVICE void add_residual(Order order, uint32_t memory, float (&values)[Count]) const {
    with_dtype<DType::float16, DType::bfloat16>(program.sources[0].dtype, [&](auto from) {
#pragma unroll
      for (int subtile = 0; subtile < Count / subtile_values; ++subtile) {
        uint32_t pairs[Features];
        order.move(std::false_type(), pairs, memory, subtile);
#pragma unroll
        for (int i = 0; i < subtile_values; ++i) {
          const auto bits = uint16_t(pairs[i / 2] >> i % 2 * 16);
          values[Order::value_at(subtile * Features + i / 2, i % 2)] +=
              from == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
        }
      }
    });
  }

  /// How many subtiles the staging holds.
  [[nodiscard]] SIEVELET_DEVICE int room() const {
    return (product.plan.staging_bytes == most_staging_bytes ? 2 : 1) *
           (most_staging_bytes / 2 / bytes);
  }

  /// Whether the first subtiles' residual waits in the staging while the accumulators are made.
  template <class Store>
  [[nodiscard]] SIEVELET_DEVICE bool fetches_early() const {
    return Store::has_own_staging && product.plan.cluster == 1;
  }

  /// Starts filling the staging.
  SIEVELET_DEVICE void fetch_residual(int first_part, uint32_t memory) const {
#pragma unroll 1
    for (int i = 0; i < min(room(), parts() - first_part); ++i) {
      if (is_ragged(program, program.sources[0])) {
        move_elements<false, uint16_t>(program, program.sources[0], place_of(first_part + i),
                                       memory + i * bytes);
        continue;
      }
      for_each_piece<2>(
          program.sources[0], first_part + i, memory + i * bytes,
          [](int, uint32_t to, const char* from, bool inside) { copy_async(to, from, inside); });
    }
    commit_copies();
  }
};

/// The warp stores its subtiles itself, from memory that held its steps.
struct LaneStores {
  static constexpr bool has_own_staging = false;
  uint32_t memory;

  static SIEVELET_DEVICE void drain() { __syncwarp(); }

  template <int Count, class Subtiles>
  SIEVELET_DEVICE void write(const Subtiles& subtiles, int part, uint32_t place) const {
    static_assert(Count == 1);
    subtiles.template store_by_lanes<2>(part, place);
  }
};

}  // namespace sievelet::cuda
