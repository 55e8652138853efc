#include "formats/npy.hpp"

#include "fuzz.hpp"

void sievelet::fuzz::try_file(std::string_view bytes) {
  const std::string name = "array";
  Array array;
  if (!accepts(name, [&] { array = formats::parse_npy(name, bytes); })) return;
  // int16 widens to int64.
  require(array.bytes().size() <= 4 * bytes.size(), "the array is no larger than the file allows");
  require(std::ranges::equal(Array::copy_of(array).bytes(), array.bytes()), "it is row-major");
}
