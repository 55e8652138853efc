#pragma once

#include "fuzz.hpp"
#include "matrix/strips.hpp"

namespace sievelet::fuzz {

inline void try_sparse_text(decltype(formats::parse_mtx) parse, std::string_view bytes) {
  const std::string name = "matrix";
  formats::Entries read;
  if (!accepts(name, [&] { read = parse(name, bytes); })) return;
  require(read.entries.size() <= bytes.size(), "there are no more entries than bytes");
  for (const formats::Entry& entry : read.entries) {
    require(entry.row >= 0 && entry.row < read.rows, "each entry lies in a row");
    require(entry.column >= 0 && entry.column < read.columns, "each entry lies in a column");
  }
  if (read.rows > 4096) return;  // empty rows cost time, and reach no other code
  Matrix matrix;
  if (accepts(name, [&] { matrix = matrix_of(name, read); })) check_matrix(matrix);
}

}  // namespace sievelet::fuzz
