// The end of a sparse kernel's shortcut. A warp's values get their activation and residual, are
// rounded, and go through shared memory to the result, in patches of 64 tokens. Bytes take that way
// as 16-bit values.
#pragma once

#include "cuda/common/requantize.cuh"
#include "cuda/sparse/sparse_tile.cuh"
#include "cuda/sparse/staged_patch.cuh"

namespace sievelet::cuda {

/// One warp's `Features` features of a tile.
template <int Features>
struct WarpPatches {
  static constexpr int bytes = Features * patch_tokens * 2;
  const Product& product;
  const Program& program;
  const SparseTile& tile;
  int feature;
  uint32_t staging;  ///< counted from the start of shared memory

  [[nodiscard]] SIEVELET_DEVICE int parts() const {
    return product.plan.tile_tokens / patch_tokens;
  }

  /// Calls `body` with those of `Count` patches that the tile has, and their places in the staging.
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
    const Patch patch = tile.patch(product, feature, Features, part * patch_tokens, patch_tokens);
    if (product.features_are_columns) {
      StagedPatch<Features>{memory}.template for_each_piece<patch_tokens, Size>(program, matrix,
                                                                                patch, body);
    } else {
      StagedPatch<patch_tokens>{memory}.template for_each_piece<Features, Size>(program, matrix,
                                                                                patch, body);
    }
  }

  /// Before the products: asks for what the epilogue will read, beyond its `WarpTerms`.
  template <bool Short, class Outlet>
  SIEVELET_DEVICE void ask_for_operands(const Outlet& outlet) const {
    if (!(Short ? program.shortcut.adds_residual : program.reads_arrays)) return;
    if (Short && fetches_early<Outlet>()) {
      outlet.drain();
      fetch_residual(0, kept_in_register(outlet.memory + staging));
      if (parts() <= room()) return;
    }
    prefetch_operands(program, tile.patch(product, feature, Features, 0, product.plan.tile_tokens));
  }

  /// Takes a thread's sums to the result. `head(part, values)` makes values of the sums of some
  /// patches, and `with_order(body)` calls `body` with their `PairOrder`.
  ///
  /// With two warps to a scheduler each branch costs as much as dozens of instructions, so short
  /// steps run on the whole tile at once. Long ones would outgrow the instruction cache that way,
  /// and go through the same instructions twice.
  template <int Count, class Outlet, class Head, class WithOrder>
  SIEVELET_DEVICE void take_shortcut(const uint32_t (&sums)[Count], const Outlet& outlet, Head head,
                                     WithOrder with_order) const {
    const Op activation = program.shortcut.activation;
    const auto take = [&]<int Taken>(float(&values)[Taken], int first) {
#pragma unroll
      for (int i = 0; i < Taken; ++i) values[i] = __uint_as_float(sums[first + i]);
    };
    if constexpr (Outlet::has_own_staging && Count > pass_values) {
      if ((activation == Op::none || activation == Op::relu) && !program.shortcut.quantizes &&
          product.plan.finishes_at_once) {
        float values[Count];
        take(values, 0);
        if (program.reads_arrays) head(0, values);
        if (activation == Op::relu) activate_common(Op::relu, values);
        return write(outlet, 0, values, with_order);
      }
    }
    float values[pass_values];
    take(values, 0);
#pragma unroll 1
    for (int part = 0;;) {
      if (program.reads_arrays) head(part, values);
      activate_common(activation, values);
      write(outlet, part, values, with_order);
      if (Count == pass_values || (part += pass_values / patch_values) >= parts()) break;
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
  static constexpr int patch_values = 2 * Features;  ///< of one thread
  static constexpr int pass_values = 64;

  /// Finishes the patches from `part` on. They fill the warp's staging in turn, and start over once
  /// all of them have left.
  template <int Count, class Outlet, class WithOrder>
  SIEVELET_DEVICE void write(const Outlet& outlet, int part, float (&values)[Count],
                             WithOrder with_order) const {
    constexpr int patches = Count / patch_values;
    const int slot = part & (room() - 1);
    // Addresses hoisted out of a kernel's loop over its tiles would not fit beside its sums.
    const uint32_t memory = kept_in_register(outlet.memory + staging + slot * bytes);
    if (slot == 0) outlet.drain();
    if (program.shortcut.adds_residual) {
      if (slot == 0 && !(part == 0 && fetches_early<Outlet>())) fetch_residual(part, memory);
      wait_for_copies<0>();
      __syncwarp();
      with_order([&](auto order) { add_residual(order, memory, values); });
      __syncwarp();
    }
    if (Count == pass_values && program.shortcut.quantizes) {
      requantize(program, values);
      with_order([&](auto order) {
        stage<patches>(order, memory, [&](int low, int high) {
          const uint32_t four = word(values[low / piece * piece + low / 4 % 2]);
          return __byte_perm(four, 0, 0x4040 | high % 4 << 8 | low % 4);
        });
      });
      return for_each_part<patches>(part, memory,
                                    [&](int at, uint32_t from) { store_by_lanes<1>(at, from); });
    }
    with_order([&](auto order) {
      with_dtype<DType::float16, DType::bfloat16>(program.out.dtype, [&](auto to) {
        stage<patches>(order, memory, [&](int low, int high) {
          return encode_pair<decltype(to)::value>(values[low], values[high]);
        });
      });
    });
    outlet.template store<patches>(*this, part, memory);
  }

  /// `pair_of(low, high)` has the bits of two values, by their numbers.
  template <int Patches, class Order, class PairOf>
  static SIEVELET_DEVICE void stage(Order order, uint32_t memory, PairOf pair_of) {
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) {
      uint32_t pairs[Features];
#pragma unroll
      for (int i = 0; i < Features; ++i) {
        const int pair = patch * Features + i;
        pairs[i] = pair_of(Order::value_at(pair, 0), Order::value_at(pair, 1));
      }
      order.move(std::true_type(), pairs, memory, patch);
    }
  }

  template <int Count, class Order>
  SIEVELET_DEVICE void add_residual(Order order, uint32_t memory, float (&values)[Count]) const {
    with_dtype<DType::float16, DType::bfloat16>(program.sources[0].dtype, [&](auto from) {
#pragma unroll
      for (int patch = 0; patch < Count / patch_values; ++patch) {
        uint32_t pairs[Features];
        order.move(std::false_type(), pairs, memory, patch);
#pragma unroll
        for (int i = 0; i < patch_values; ++i) {
          const auto bits = uint16_t(pairs[i / 2] >> i % 2 * 16);
          values[Order::value_at(patch * Features + i / 2, i % 2)] +=
              from == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
        }
      }
    });
  }

  /// How many patches the staging holds.
  [[nodiscard]] SIEVELET_DEVICE int room() const {
    return (product.plan.staging_bytes == most_staging_bytes ? 2 : 1) *
           (most_staging_bytes / 2 / bytes);
  }

  /// Whether the first patches' residual waits in the staging while the sums are made.
  template <class Outlet>
  [[nodiscard]] SIEVELET_DEVICE bool fetches_early() const {
    return Outlet::has_own_staging && product.plan.cluster == 1;
  }

  /// Starts filling the staging.
  SIEVELET_DEVICE void fetch_residual(int first_part, uint32_t memory) const {
#pragma unroll 1
    for (int i = 0; i < min(room(), parts() - first_part); ++i) {
      for_each_piece<2>(
          program.sources[0], first_part + i, memory + i * bytes,
          [](int, uint32_t to, const char* from, bool inside) { copy_async(to, from, inside); });
    }
    commit_copies();
  }
};

/// The warp stores its patches itself, from memory that held its steps.
struct LaneStores {
  static constexpr bool has_own_staging = false;
  uint32_t memory;

  static SIEVELET_DEVICE void drain() { __syncwarp(); }

  template <int Count, class Patches>
  SIEVELET_DEVICE void store(const Patches& patches, int part, uint32_t place) const {
    static_assert(Count == 1);
    patches.template store_by_lanes<2>(part, place);
  }
};

}  // namespace sievelet::cuda
