#include "weights/sparse.hpp"

#include <algorithm>
#include <numeric>

#include "core/errors.hpp"

namespace sievelet::weights {
namespace {

const SparseLayout& sparse_of(const Layout& layout) {
  return std::visit(
      []<class Format>(const Format& format) -> const SparseLayout& {
        if constexpr (std::is_base_of_v<SparseLayout, Format>) {
          return format;
        } else {
          fail("a dense weight cannot be joined to a sparse one");
        }
      },
      layout.format);
}

}  // namespace

std::vector<int32_t> order_units(SparseLayout& sparse, const std::vector<int64_t>& lengths) {
  std::vector<int32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return lengths[a] > lengths[b]; });
  sparse.steps = std::reduce(lengths.begin(), lengths.end());
  sparse.longest = order.empty() ? 0 : lengths[order[0]];
  return order;
}

void check_steps(const SparseLayout& sparse) {
  if (sparse.steps > INT32_MAX) fail("weight packs to more than 2^31 steps, which is the limit");
}

std::vector<int32_t> places_of(const SparseLayout& sparse, int64_t rows, const uint8_t* bytes) {
  const auto* first_rows = array_at<const int32_t>(bytes, sparse.order);
  std::vector<int32_t> places(ceil_div(rows, sparse.height));
  for (int32_t place = 0; place < std::ssize(places); ++place) {
    places[first_rows[place] / sparse.height] = place;
  }
  return places;
}

void set_even_steps(SparseLayout& sparse, int64_t rows, int64_t steps) {
  sparse.longest = steps;
  sparse.steps = steps * ceil_div(rows, sparse.height);
}

bool has_even_steps(const SparseLayout& sparse, int64_t rows) {
  return sparse.steps == sparse.longest * (rows / sparse.height);
}

void slice_units(SparseLayout& sparse, int offsets, int64_t first, int64_t rows) {
  const int64_t skipped = first / sparse.height;
  sparse.offsets += skipped * offsets * sizeof(uint32_t);
  sparse.first_step += static_cast<uint32_t>(skipped * sparse.longest);
  set_even_steps(sparse, rows, sparse.longest);
}

void UnitJoiner::join(Layout& layout, SparseLayout& sparse, int offsets, int value_bytes,
                      int index_bytes) {
  sparse.first_step = 0;
  set_even_steps(sparse, layout.features, sparse.longest);
  check_steps(sparse);
  layout.values = join_by_step([](const Layout& part) { return part.values; }, value_bytes);
  sparse.indices =
      join_by_step([](const Layout& part) { return sparse_of(part).indices; }, index_bytes);

  std::vector<uint32_t> table = {0};
  for (const Part& part : parts_) {
    std::vector<uint32_t> own(size_t(part.layout.features / sparse.height) * offsets + 1);
    copy_bytes(part.device, own.data(), part.data + sparse_of(part.layout).offsets,
               own.size() * sizeof(uint32_t));
    const uint32_t shift = table.back() - own[0];
    for (size_t i = 1; i < own.size(); ++i) table.push_back(own[i] + shift);
  }
  sparse.offsets = image_.append(table);
  std::vector<int32_t> order;
  for (int32_t row = 0; row < layout.features; row += sparse.height) order.push_back(row);
  sparse.order = image_.append(order);
}

size_t UnitJoiner::join_by_step(const std::function<size_t(const Layout&)>& start_of,
                                int64_t bytes) {
  return concat_array(parts_, image_, [&](const Layout& part) {
    const SparseLayout& sparse = sparse_of(part);
    return Extent{start_of(part) + sparse.first_step * bytes, sparse.steps * bytes};
  });
}

}  // namespace sievelet::weights
