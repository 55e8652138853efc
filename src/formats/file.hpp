// Reading files, and replacing them in one step.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace sievelet::formats {

/// In lower case and with its dot, such as ".npy".
std::string extension_of(const std::filesystem::path& path);

std::string read_file(const std::filesystem::path& path);

/// A file that is read in pieces. It stays the same file if its path is given to another.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::string name_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::int64_t size_ = 0;
};

using Sink = std::function<void(std::span<const std::byte>)>;

/// So that long work does not end in finding that its result has nowhere to go.
void check_writable(const std::filesystem::path& path);

/// Replaces the file in one step, so that a failure leaves the old one whole.
void write_file(const std::filesystem::path& path, const std::function<void(const Sink&)>& produce);
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace sievelet::formats
