// numpy's file format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "sievelet/array.hpp"

namespace sievelet::formats {

/// By its name.
bool is_npy(const std::filesystem::path& path);

/// A row-major, native-endian array, whatever the file's order. Integer types that `DType` lacks
/// become int64.
Array parse_npy(const std::string& name, std::string_view bytes);
Array read_npy(const std::filesystem::path& path);

void write_npy(const std::filesystem::path& path, const View& array);

}  // namespace sievelet::formats
