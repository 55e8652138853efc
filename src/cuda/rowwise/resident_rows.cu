// The fast row kernel: each element is read once, 16 bytes at a time, and stays in a register until
// the row's statistics are known.
//
// A thread holds up to three fragments of two pieces, laid out as `TensorHadamard` wants them, so
// four lanes hold up to three consecutive tiles of 64 columns. The inputs usually come from the L2,
// and then the number of instructions for an element sets the speed. What a job asks for is decided
// by uniform branches around whole fragments, not by instantiations.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/common/launch.hpp"
#include "cuda/rowwise/hadamard.cuh"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/resident_rows.hpp"
#include "cuda/rowwise/row_group.cuh"
#include "device/facts.hpp"

namespace sievelet::cuda {
namespace {

constexpr int most_fragments = 3;
constexpr int tile = 4 * fragment_size;

/// The largest block whose threads have the registers that they need.
constexpr int most_threads(DType x, int fragments) {
  if (x == DType::float32) return fragments == 1 ? 1024 : 512;
  return fragments < 3 ? 1024 : 768;
}

/// Rows that take at most a warp share a block of this many threads.
constexpr int shared_block_threads = 128;

/// What is read in place of a parameter that was left out.
__device__ __align__(16) float zeros[most_fragments * tile];

/// The undecoded words of a fragment.
using Words = Piece[2];

template <DType X>
SIEVELET_DEVICE void add_words(Piece& sums, const Piece& terms) {
#pragma unroll
  for (int i = 0; i < 2 * size_of(X); ++i) {
    using Pair = std::conditional_t<X == DType::float32, float,
                                    std::conditional_t<X == DType::float16, half2, nv_bfloat162>>;
    sums[i] = bits_as<float>(bits_as<Pair>(sums[i]) + bits_as<Pair>(terms[i]));
  }
}

template <DType From>
SIEVELET_DEVICE void unpack(const Words& words, Fragment& values) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 2 * size_of(From); ++i) values[half * piece + i] = words[half][i];
    if constexpr (is_half(From)) decode<From>(values + half * piece);
  }
}

template <DType To>
SIEVELET_DEVICE void pack(const Fragment& values, Words& words) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < piece; ++i) words[half][i] = values[half * piece + i];
    if constexpr (is_half(To)) encode<To>(words[half]);
  }
}

template <DType X, int Fragments>
class ResidentRow {
 public:
  /// `threads` share each row.
  SIEVELET_DEVICE ResidentRow(const RowwiseJob& job, int threads) : job_(job), group_(threads) {
    const int shift = __ffs(threads) - 1;
    const bool shares_block = threads <= 32;
    const int thread = shares_block ? threadIdx.x & (threads - 1) : threadIdx.x;
    const int row = shares_block
                        ? blockIdx.x * (shared_block_threads >> shift) + (threadIdx.x >> shift)
                        : blockIdx.x;
    const int rows = job.batch * job.rows;
    index_ = job.index_of(min(row, rows - 1));
    first_ = thread / 4 * Fragments * tile + thread % 4 * piece;
    is_active_ = row < rows && first_ < job.columns;
    is_leader_ = row < rows && thread == 0;
    if (!is_active_) first_ = 0;
  }

  /// With few rows nothing hides the wait for a norm's parameters, which may have left the L2.
  SIEVELET_DEVICE void prefetch_parameters() const {
    for (const RowArray* array : {&job_.weight, &job_.bias}) {
      if (!*array) continue;
      const int size = size_of(array->dtype);
      const uint8_t* row = address_in(*array, size);
      for (const int half : {0, 1}) prefetch_sector(row + readable(0, half) * size);
    }
  }

  SIEVELET_DEVICE void compute() {
    Words words[Fragments];
    load_all(job_.x, words);
    if (job_.norm != Norm::none) {
      if (job_.residual) add_residual(words);
      normalize(words);
    } else if (job_.up || job_.activation != Op::none) {
      gate(words);
    }
    if (job_.out) store_all(job_.out, words);
    if (!job_.values) return;
    Fragment values[Fragments];
    rotate(words, values);
    job_.is_dynamic ? quantize_dynamic(values) : quantize_static(values);
  }

 private:
  /// Of a piece, from the thread's first.
  SIEVELET_DEVICE static constexpr int offset_of(int fragment, int half) {
    return fragment * tile + half * (tile / 2);
  }

  /// Only a thread with one fragment can have the row's end between its pieces.
  [[nodiscard]] SIEVELET_DEVICE bool holds(int fragment, int half) const {
    return is_active_ && (Fragments > 1 || first_ + offset_of(fragment, half) < job_.columns);
  }

  /// A piece past the end of the row is read from elsewhere in it, so that no load needs a branch.
  [[nodiscard]] SIEVELET_DEVICE int readable(int fragment, int half) const {
    return Fragments > 1 || holds(fragment, half) ? offset_of(fragment, half) : 0;
  }

  [[nodiscard]] SIEVELET_DEVICE uint8_t* address_in(const RowArray& array, int size) const {
    return static_cast<uint8_t*>(array.data) + (array.start(index_) + first_) * size;
  }

  SIEVELET_DEVICE void load_all(const RowArray& array, Words (&words)[Fragments]) const {
    const uint8_t* row = address_in(array, size_of(X));
    for_each_piece([&](int f, int half) {
      fetch_aligned<size_of(X)>(row, readable(f, half), words[f][half]);
    });
  }

  SIEVELET_DEVICE void store_all(const RowArray& array, const Words (&words)[Fragments]) const {
    uint8_t* row = address_in(array, size_of(X));
    for_each_piece([&](int f, int half) {
      if (holds(f, half)) put_aligned<size_of(X)>(row, offset_of(f, half), words[f][half]);
    });
  }

  template <class Body>
  SIEVELET_DEVICE static void for_each_piece(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) body(i / 2, i % 2);
  }

  SIEVELET_DEVICE void add_residual(Words (&words)[Fragments]) const {
    Words terms[Fragments];
    load_all(job_.residual, terms);
    for_each_piece([&](int f, int half) { add_words<X>(words[f][half], terms[f][half]); });
    if (job_.sum) store_all(job_.sum, words);
  }

  SIEVELET_DEVICE void gate(Words (&words)[Fragments]) const {
    Words up[Fragments];
    if (job_.up) load_all(job_.up, up);
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      Fragment values;
      unpack<X>(words[f], values);
      activate(job_.activation, values);
      if (job_.up) {
        Fragment factors;
        unpack<X>(up[f], factors);
#pragma unroll
        for (int i = 0; i < fragment_size; ++i) values[i] *= factors[i];
      }
      pack<X>(values, words[f]);
    }
  }

  /// Folds the values of the pieces that lie within the row.
  template <class Fold, class Combine>
  SIEVELET_DEVICE float reduce(const Fragment (&values)[Fragments], Fold fold,
                               Combine combine) const {
    float total = 0;
    for_each_piece([&](int f, int half) {
      float part = 0;
#pragma unroll
      for (int i = 0; i < piece; ++i) part = fold(part, values[f][half * piece + i]);
      if (holds(f, half)) total = combine(total, part);
    });
    return total;
  }

  SIEVELET_DEVICE void normalize(Words (&words)[Fragments]) const {
    const auto plus = [](float a, float b) { return a + b; };
    const auto columns = static_cast<float>(job_.columns);
    Fragment values[Fragments];
#pragma unroll
    for (int f = 0; f < Fragments; ++f) unpack<X>(words[f], values[f]);
    if (job_.norm == Norm::layer) {
      const float mean = group_.sum(reduce(values, plus, plus), RowGroup::mean) / columns;
#pragma unroll
      for (int i = 0; i < Fragments * fragment_size; ++i) {
        values[i / fragment_size][i % fragment_size] -= mean;
      }
    }
    const float squares = reduce(
        values, [](float sum, float h) { return fused(h, h, sum); }, plus);
    float factor = rsqrtf(group_.sum(squares, RowGroup::variance) / columns + job_.eps);

    // First the weight and bias, then the scale and shift, through one copy of the code.
    const bool modulates = job_.scale || job_.shift;
#pragma unroll 1
    for (int stage = modulates && !job_.weight && !job_.bias; stage <= modulates; ++stage) {
      const RowArray& times = stage == 0 ? job_.weight : job_.scale;
      const RowArray& terms = stage == 0 ? job_.bias : job_.shift;
      const float one = stage == 0 && times ? 0 : factor;
      if (X == DType::float32 || (times ? times : terms).dtype == X) {
        apply_affine<X>(times, terms, factor, one, values);
      } else {
        apply_affine<DType::float32>(times, terms, factor, one, values);
      }
      factor = 1;
    }
#pragma unroll
    for (int f = 0; f < Fragments; ++f) pack<X>(values[f], words[f]);
  }

  /// `values * (times * factor + offset) + terms`.
  template <DType From>
  SIEVELET_DEVICE void apply_affine(const RowArray& times, const RowArray& terms, float factor,
                                    float offset, Fragment (&values)[Fragments]) const {
    const auto row_of = [&](const RowArray& array) -> const void* {
      return array ? address_in(array, size_of(From)) : static_cast<void*>(zeros);
    };
    const void* times_row = row_of(times);
    const void* terms_row = row_of(terms);
    for_each_piece([&](int f, int half) {
      Piece a;
      Piece b;
      fetch_aligned<size_of(From)>(times_row, readable(f, half), a);
      fetch_aligned<size_of(From)>(terms_row, readable(f, half), b);
      if constexpr (is_half(From)) decode<From>(a), decode<From>(b);
#pragma unroll
      for (int i = 0; i < piece; ++i) {
        float& value = values[f][half * piece + i];
        value = fused(value, fused(a[i], factor, offset), b[i]);
      }
    });
  }

  SIEVELET_DEVICE void rotate(const Words (&words)[Fragments],
                              Fragment (&values)[Fragments]) const {
    const int block = job_.rotation;
    const bool uses_tensor_cores = is_half(X) && block >= TensorHadamard<X>::block;
    if (uses_tensor_cores) {
      const TensorHadamard<X> hadamard;
#pragma unroll
      for (int f = 0; f < Fragments; ++f) hadamard.apply(words[f][0], words[f][1], values[f]);
    } else {
#pragma unroll
      for (int f = 0; f < Fragments; ++f) unpack<X>(words[f], values[f]);
    }
    if (block == (uses_tensor_cores ? TensorHadamard<X>::block : 0)) return;
    const float factor = hadamard_factor(block) * (uses_tensor_cores ? 8 : 1);
#pragma unroll
    for (Fragment& fragment : values) {
      multiply_by(fragment, factor);
      if (!uses_tensor_cores) {
        register_butterflies<1>(fragment);
        if (block > 2) register_butterflies<2>(fragment);
        if (block > 4) register_butterflies<4>(fragment);
        if (block > 32) register_butterflies<piece>(fragment);
      }
      // The lanes within a tile, then those of other tiles. Two fragments are two tiles already.
      const int lanes = block <= tile ? min(block / piece, 4) : block / (Fragments * fragment_size);
      lane_butterflies(fragment, uses_tensor_cores ? 4 : 1, lanes);
    }
    if constexpr (Fragments == 2) {
      if (block <= tile) return;
#pragma unroll
      for (int i = 0; i < fragment_size; ++i) butterfly(values[0][i], values[1][i]);
    }
  }

  /// Returns a scale that has a safe reciprocal, and changes the values to keep their quotients.
  SIEVELET_DEVICE static float make_safe(float scale, Fragment (&values)[Fragments]) {
    if (has_safe_reciprocal(scale)) return scale;
    const bool is_finite = magnitude(scale) < infinity;
    const float power = magnitude(scale) < 0x1p-30F  ? 0x1p90F
                        : magnitude(scale) > 0x1p30F ? 0x1p-90F
                                                     : 1;
    const float factor = copysignf(power, scale);
#pragma unroll
    for (int i = 0; i < Fragments * fragment_size; ++i) {
      float& value = values[i / fragment_size][i % fragment_size];
      value = is_finite ? value * factor : 0;
    }
    return is_finite ? larger(scale * factor, 0x1p-80F) : 1;
  }

  SIEVELET_DEVICE void quantize_dynamic(Fragment (&values)[Fragments]) const {
    const auto most = [](float a, float b) { return larger(a, magnitude(b)); };
    const float reach = bits_as<float>(group_.largest(reduce(values, most, most)));
    float scale = grid_for({0, reach}, DType::int8, true).scale;
    if (is_leader_) {
      static_cast<float*>(job_.scales.data)[job_.scales.start(index_)] = scale;
    }
    scale = make_safe(scale, values);
    const float reciprocal = 1 / scale;
    uint8_t* row = address_in(job_.values, 1);
    for_each_piece([&](int f, int half) {
      // Nothing can saturate, so a rounded float's low byte is the result. A conversion would
      // take the special function unit, which the activations need.
      const auto rounded = [&](int i) {
        return word(exact_quotient(values[f][half * piece + i], scale, reciprocal) + rounder);
      };
      const auto four = [&](int i) {
        return __uint_as_float(__byte_perm(__byte_perm(rounded(i), rounded(i + 1), 0x40),
                                           __byte_perm(rounded(i + 2), rounded(i + 3), 0x40),
                                           0x5410));
      };
      const float bytes[] = {four(0), four(4)};
      if (holds(f, half)) put_aligned<1>(row, offset_of(f, half), bytes);
    });
  }

  SIEVELET_DEVICE void quantize_static(Fragment (&values)[Fragments]) const {
    const float scale = make_safe(job_.scales.number_or(index_, job_.static_scale), values);
    const float reciprocal = 1 / scale;
    // uint8 is int8 with 128 more, which is its top bit flipped.
    const uint32_t flip = job_.values.dtype == DType::uint8 ? 0x80808080 : 0;
    const int zero_point =
        static_cast<int>(job_.zero_points.number_or(index_, job_.static_zero_point)) - (flip & 128);
    uint8_t* row = address_in(job_.values, 1);
    for_each_piece([&](int f, int half) {
      Piece steps;
#pragma unroll
      for (int i = 0; i < piece; ++i) {
        const float value = bounded(values[f][half * piece + i], grid_reach * scale);
        steps[i] = exact_quotient(value, scale, reciprocal);
      }
      encode<DType::int8>(steps, zero_point);
      const float bytes[] = {__uint_as_float(word(steps[0]) ^ flip),
                             __uint_as_float(word(steps[1]) ^ flip)};
      if (holds(f, half)) put_aligned<1>(row, offset_of(f, half), bytes);
    });
  }

  const RowwiseJob& job_;
  const RowGroup group_;
  RowIndex index_;
  int first_;       ///< the thread's first column
  bool is_active_;  ///< whether that is in a row
  bool is_leader_;
};

template <DType X, int Fragments>
__global__ void __launch_bounds__(most_threads(X, Fragments))
    resident_rows_kernel(const __grid_constant__ RowwiseJob job, int threads) {
  ResidentRow<X, Fragments> row(job, threads);
  if constexpr (Fragments == 1) row.prefetch_parameters();
  begin_pass();
  row.compute();
}

/// Whether the array is left out, or its pieces are contiguous and aligned.
bool has_whole_pieces(const RowArray& array) {
  const int64_t size = size_of(array.dtype);
  const int64_t addresses =
      reinterpret_cast<std::intptr_t>(array.data) | (array.batch_stride | array.row_stride) * size;
  return !array ||
         (array.column_stride == 1 && addresses % std::min<int64_t>(16, piece * size) == 0);
}

bool suits(const RowwiseJob& job) {
  const DType x = job.x.dtype;
  const auto is_like_x = [&](const RowArray& array) {
    return !array || (array.dtype == x && has_whole_pieces(array));
  };
  const auto is_affine_pair = [&](const RowArray& a, const RowArray& b) {
    const DType dtype = (a ? a : b).dtype;
    return (dtype == x || dtype == DType::float32) && (!b || b.dtype == dtype) &&
           has_whole_pieces(a) && has_whole_pieces(b);
  };
  return !is_byte(x) && job.columns > 0 && job.columns % piece == 0 &&
         std::ranges::all_of(std::array{job.x, job.residual, job.up, job.sum, job.out},
                             is_like_x) &&
         is_affine_pair(job.weight, job.bias) && is_affine_pair(job.scale, job.shift) &&
         (!job.values || is_byte(job.values.dtype)) && has_whole_pieces(job.values);
}

struct RowShape {
  int fragments = 0;  ///< none where the row is too wide
  int threads = 0;
};

/// While the device has threads to spare, the fewest fragments are done soonest. Beyond that, the
/// best shape is the one that issues the fewest instructions.
RowShape choose_shape(const RowwiseJob& job, const DeviceFacts& device) {
  constexpr int threads_at_once = 1024;  // on an SM
  constexpr double fixed_work = 0.5;     // a thread's addresses and reductions, in fragments
  RowShape best;
  double least_work = 0;
  for (int fragments = 1; fragments <= most_fragments; ++fragments) {
    if (fragments > 1 && job.columns % (fragments * tile) != 0) continue;
    if (fragments == 3 && job.rotation > tile) continue;
    const int needed = 4 * ceil_div(job.columns, fragments * tile);
    const int threads = needed < 32 ? int(std::bit_ceil(unsigned(needed))) : round_up(needed, 32);
    if (threads > most_threads(job.x.dtype, fragments)) continue;
    if (int64_t{job.batch} * job.rows * threads <= device.processors * threads_at_once) {
      return {fragments, threads};
    }
    const double work = threads * (fragments + fixed_work);
    if (best.fragments == 0 || work < least_work) best = {fragments, threads}, least_work = work;
  }
  return best;
}

template <DType X>
void launch_rows(const Context& context, const RowwiseJob& job, RowShape shape) {
  const int block = shape.threads <= 32 ? shared_block_threads : shape.threads;
  const Geometry geometry{ceil_div(int64_t{job.batch} * job.rows, block / shape.threads), block};
  switch (shape.fragments) {
    case 1: return launch<resident_rows_kernel<X, 1>>(context, geometry, job, shape.threads);
    case 2: return launch<resident_rows_kernel<X, 2>>(context, geometry, job, shape.threads);
    default: return launch<resident_rows_kernel<X, 3>>(context, geometry, job, shape.threads);
  }
}

}  // namespace

bool try_resident_rows(const Context& context, const RowwiseJob& job) {
  const RowShape shape = suits(job) ? choose_shape(job, facts_of(context.device)) : RowShape{};
  if (shape.fragments == 0) return false;
  switch (job.x.dtype) {
    case DType::float16: launch_rows<DType::float16>(context, job, shape); break;
    case DType::bfloat16: launch_rows<DType::bfloat16>(context, job, shape); break;
    default: launch_rows<DType::float32>(context, job, shape);
  }
  return true;
}

}  // namespace sievelet::cuda
