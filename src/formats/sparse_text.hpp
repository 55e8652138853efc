// The text formats of sparse matrices. `name` is the file's, for messages.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.hpp"

namespace sievelet::formats {

/// The most rows or columns in a matrix file.
inline constexpr int64_t max_file_extent = int64_t{1} << 24;

struct Entry {
  int32_t row;
  int32_t column;
  double value;
};

/// Entries in any order; one position may occur several times.
struct Entries {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<Entry> entries;
  bool is_pattern = false;  ///< repeats are one entry; otherwise they add up
};

/// The Deep Learning Matrix Collection's CSR patterns.
Entries parse_smtx(const std::string& name, std::string_view bytes);

/// Matrix Market, with its symmetries spelled out.
Entries parse_mtx(const std::string& name, std::string_view bytes);

}  // namespace sievelet::formats
