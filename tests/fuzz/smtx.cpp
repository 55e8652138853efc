#include "sparse_text.hpp"

void sievelet::fuzz::try_file(std::string_view bytes) {
  try_sparse_text(formats::parse_smtx, bytes);
}
