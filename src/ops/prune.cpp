// Choosing column vectors by their worth, in the pattern that the kernels run fastest.
#include "sievelet/prune.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/checks.hpp"
#include "matrix/rows.hpp"
#include "weights/layout.hpp"

namespace sievelet {
namespace {

/// The lowest strips that keep tensor cores busy; taller ones cost accuracy for little speed.
constexpr int default_vector = 32;

/// Columns that a step takes from each residue modulo 8, and in all.
constexpr int per_residue = 2;
constexpr int per_step = 8 * per_residue;

using Worth = std::vector<double>;

/// What each column of the strip that starts at `first` is worth.
Worth worth_of(const HostArray& scores, bool squared, int64_t first, int vector) {
  const int64_t columns = scores.shape[1];
  Worth worth(columns);
  std::vector<double> numbers(columns);
  for (int64_t row = first; row < std::min(first + vector, scores.shape[0]); ++row) {
    read_numbers<double>(scores.row(row), scores.dtype, numbers);
    for (int64_t column = 0; column < columns; ++column) {
      worth[column] += squared ? numbers[column] * numbers[column] : numbers[column];
    }
  }
  if (const auto nan = std::ranges::find_if(worth, [](double w) { return std::isnan(w); });
      nan != worth.end()) {
    fail(squared ? "weight" : "scores", " has a NaN in column ", nan - worth.begin(),
         "; expected numbers");
  }
  return worth;
}

/// Every `stride`th column from `begin` up to `end`, the worthiest first.
std::vector<int64_t> ranked(const Worth& worth, int64_t begin, int64_t end, int64_t stride) {
  std::vector<int64_t> columns;
  for (int64_t column = begin; column < end; column += stride) columns.push_back(column);
  std::stable_sort(columns.begin(), columns.end(),
                   [&](int64_t a, int64_t b) { return worth[a] > worth[b]; });
  return columns;
}

/// The step in which each column would be taken, counted within its tile.
std::vector<int> steps_of(const Worth& worth) {
  std::vector<int> steps(worth.size());
  for (int64_t tile = 0; tile < std::ssize(worth); tile += depth_tile) {
    for (int residue = 0; residue < 8; ++residue) {
      int place = 0;
      for (const int64_t column :
           ranked(worth, tile + residue, std::min(tile + depth_tile, std::ssize(worth)), 8)) {
        steps[column] = place++ / per_residue;
      }
    }
  }
  return steps;
}

/// How many steps each tile gets, so that a strip keeps about `wanted` columns. Tiles get equal
/// numbers as far as that goes, and the rest go where the band's strips gain most.
std::vector<int> share_steps(const std::vector<Worth>& worths,
                             const std::vector<std::vector<int>>& steps, int64_t wanted) {
  const int64_t columns = std::ssize(worths[0]);
  std::vector<int> shares(ceil_div(columns, depth_tile));
  for (int step = 0; step < depth_tile / per_step; ++step) {
    Worth gains(shares.size());
    std::vector<int64_t> sizes(shares.size());
    for (size_t strip = 0; strip < worths.size(); ++strip) {
      for (int64_t column = 0; column < columns; ++column) {
        if (steps[strip][column] != step) continue;
        gains[column / depth_tile] += worths[strip][column];
        sizes[column / depth_tile] += strip == 0 ? 1 : 0;
      }
    }
    for (const int64_t tile : ranked(gains, 0, std::ssize(gains), 1)) {
      if (2 * wanted < sizes[tile]) return shares;
      wanted -= sizes[tile];
      ++shares[tile];
    }
  }
  return shares;
}

class Pruner {
 public:
  Pruner(const HostArray& scores, bool squared, int vector, int64_t wanted)
      : scores_(scores), squared_(squared), vector_(vector), wanted_(wanted) {}

  void keep_freely() {
    for (int64_t first = 0; first < rows(); first += vector_) {
      const auto columns = ranked(worth_of(scores_, squared_, first, vector_), 0, depth(), 1);
      std::fill_n(row(first), depth(), 0);
      for (const int64_t column : std::span(columns).first(wanted_)) row(first)[column] = 1;
      spread(first);
    }
  }

  void keep_aligned() {
    const int band = std::max(vector_, bands::features);
    for (int64_t top = 0; top < rows(); top += band) {
      std::vector<Worth> worths;
      std::vector<std::vector<int>> steps;
      for (int64_t first = top; first < std::min(top + band, rows()); first += vector_) {
        steps.push_back(steps_of(worths.emplace_back(worth_of(scores_, squared_, first, vector_))));
      }
      const std::vector<int> shares = share_steps(worths, steps, wanted_);
      for (int64_t strip = 0; strip < std::ssize(steps); ++strip) {
        const int64_t first = top + strip * vector_;
        for (int64_t column = 0; column < depth(); ++column) {
          row(first)[column] = steps[strip][column] < shares[column / depth_tile] ? 1 : 0;
        }
        spread(first);
      }
    }
  }

  [[nodiscard]] Pruned result() const {
    return {mask_, vector_, double(removed_) / double(mask_.shape.elements())};
  }

 private:
  [[nodiscard]] int64_t rows() const { return scores_.shape[0]; }
  [[nodiscard]] int64_t depth() const { return scores_.shape[1]; }
  [[nodiscard]] uint8_t* row(int64_t index) const {
    return static_cast<uint8_t*>(mask_.data) + index * depth();
  }

  /// Copies a strip's first row to its others.
  void spread(int64_t first) {
    const int64_t end = std::min(first + vector_, rows());
    for (int64_t other = first + 1; other < end; ++other) {
      std::copy_n(row(first), depth(), row(other));
    }
    removed_ += (end - first) * std::count(row(first), row(first) + depth(), 0);
  }

  const HostArray& scores_;
  bool squared_;
  int vector_;
  int64_t wanted_;
  int64_t removed_ = 0;
  Array mask_{DType::boolean, scores_.shape};
};

/// Ties go to the earlier column.
Pruned keep_two_of_four(const HostArray& scores, bool squared) {
  const Array mask(DType::boolean, scores.shape);
  const int64_t depth = scores.shape[1];
  auto* keeps = static_cast<uint8_t*>(mask.data);
  int64_t removed = 0;
  for (int64_t row = 0; row < scores.shape[0]; ++row) {
    const Worth worth = worth_of(scores, squared, row, 1);
    for (int64_t column = 0; column < depth; ++column) {
      const int64_t first = column / 4 * 4;
      int better = 0;
      for (int64_t other = first; other < std::min(first + 4, depth); ++other) {
        better +=
            int{other < column ? worth[other] >= worth[column] : worth[other] > worth[column]};
      }
      *keeps++ = uint8_t{better < 2};
      removed += int{better >= 2};
    }
  }
  return {mask, dense_vector, double(removed) / double(mask.shape.elements())};
}

/// The height of the strips, or `dense_vector` for 2:4.
int checked_vector(double sparsity, const PruneOptions& options) {
  switch (options.pattern) {
    case Pattern::dense: fail("pattern is dense; expected column vectors or 2:4");
    case Pattern::two_four:
      if (sparsity != 0.5) fail("sparsity is ", sparsity, "; expected 0.5 with the pattern 2:4");
      if (options.vector == auto_vector) return dense_vector;
      fail("vector is ", options.vector, "; expected none with the pattern 2:4");
    case Pattern::column_vectors: break;
  }
  const int vector = options.vector == auto_vector ? default_vector : options.vector;
  check_vector(vector);
  return vector;
}

}  // namespace

Pruned prune(const View& weight, double sparsity, const PruneOptions& options) {
  check_array("weight", weight, real_types, weight.device);
  if (weight.shape.rank() != 2) fail("weight has shape ", weight.shape, "; expected [N, K]");
  if (!(sparsity >= 0 && sparsity <= 1)) fail("sparsity is ", sparsity, "; expected 0 to 1");
  const int vector = checked_vector(sparsity, options);
  if (options.scores) {
    check_array("scores", *options.scores, real_types, options.scores->device);
    check_shape("scores", options.scores->shape, weight.shape);
  }
  if (weight.shape.elements() == 0) return {Array(DType::boolean, weight.shape), vector, 0};
  const HostArray scores(options.scores.value_or(weight));
  if (vector == dense_vector) return keep_two_of_four(scores, !options.scores);
  const int64_t depth = weight.shape[1];
  const int64_t wanted = std::llround((1 - sparsity) * static_cast<double>(depth));

  // Whole steps would miss the mark by too much in a narrow matrix, or in a nearly empty one.
  const bool aligns = options.aligned && vector >= 8 &&
                      (depth >= depth_tile ? wanted >= per_step : wanted % per_step == 0);
  Pruner pruner(scores, !options.scores, vector, wanted);
  aligns ? pruner.keep_aligned() : pruner.keep_freely();
  return pruner.result();
}

}  // namespace sievelet
