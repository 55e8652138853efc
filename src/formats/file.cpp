#include "formats/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "core/errors.hpp"
#include "formats/text.hpp"

namespace sievelet::formats {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

[[noreturn]] void refuse(const fs::path& path, const char* verb, int cause = errno) {
  fail(path.string(), ": cannot be ", verb, ": ", std::strerror(cause));
}

void check_name(const fs::path& path) {
  if (path.native().find('\0') != std::string::npos) {
    fail("path holds a null character; expected a file's name");
  }
}

File open(const fs::path& path, const char* mode) {
  check_name(path);
  return {std::fopen(path.c_str(), mode), std::fclose};
}

/// What is replaced: the file behind any links.
fs::path target_of(const fs::path& path) {
  std::error_code error;
  const fs::path existing = fs::canonical(path, error);
  return error ? fs::absolute(path, error) : existing;
}

constexpr const char* descriptors = "/proc/self/fd/";

/// A file that leaves nothing behind if the process is killed; null where there can be none.
File open_nameless(const fs::path& folder) {
  const int descriptor = access(descriptors, X_OK) == 0
                             ? ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666)
                             : -1;
  return {descriptor < 0 ? nullptr : fdopen(descriptor, "wb"), std::fclose};
}

bool give_name(const File& file, const fs::path& name) {
  const std::string link = join(descriptors, fileno(file.get()));
  return linkat(AT_FDCWD, link.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

/// `path` is the name for messages.
void fill(const File& file, const fs::path& path, const std::function<void(const Sink&)>& produce) {
  if (!file) refuse(path, "written");
  produce([&](std::span<const std::byte> bytes) {
    if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file.get()) != 1) {
      refuse(path, "written");
    }
  });
  if (std::fflush(file.get()) != 0) refuse(path, "written");
}

}  // namespace

std::string extension_of(const fs::path& path) { return lower_case(path.extension().string()); }

std::string read_file(const fs::path& path) {
  const File file = open(path, "rbe");
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  while (file) {
    const size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get());
    bytes.append(chunk.data(), count);
    if (count < chunk.size()) break;
  }
  if (!file || std::ferror(file.get()) != 0) refuse(path, "read");
  return bytes;
}

InputFile::InputFile(const fs::path& path) : name_(path.string()), file_(nullptr, std::fclose) {
  std::error_code ignored;
  if (fs::is_other(path, ignored)) fail(name_, ": is a pipe or a device; expected a regular file");
  file_ = open(path, "rbe");
  struct stat status {};
  if (!file_ || fstat(fileno(file_.get()), &status) != 0) refuse(path, "read");
  if (S_ISDIR(status.st_mode)) refuse(path, "read", EISDIR);
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(fileno(file_.get()), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse(name_, "read");
    if (count == 0) fail(name_, ": was truncated while it was being read");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void check_writable(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) refuse(path, "written", EISDIR);
  if (fs::is_other(path, ignored)) return;
  if (access(target_of(path).parent_path().c_str(), W_OK) != 0) refuse(path, "written");
}

void write_file(const fs::path& path, const std::function<void(const Sink&)>& produce) {
  check_name(path);
  std::error_code ignored;
  const fs::file_status old = fs::status(path, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {  // a pipe or a device cannot be replaced
    return fill(open(path, "wbe"), path, produce);
  }
  static std::atomic<int> drafts = 0;
  const fs::path target = target_of(path);
  // Cut short, so that the longest name that a folder takes still leaves room for the ending.
  const std::string stem = target.filename().string().substr(0, 200);
  const fs::path draft = target.parent_path() / join(stem, ".", getpid(), ".", drafts++, ".part");
  File file = open_nameless(target.parent_path());
  const bool is_nameless = file != nullptr;
  if (!is_nameless) file = open(draft, "wbe");
  try {
    if (file && fs::exists(old)) fchmod(fileno(file.get()), static_cast<mode_t>(old.permissions()));
    fill(file, path, produce);
    if (fsync(fileno(file.get())) != 0 || (is_nameless && !give_name(file, draft)) ||
        std::rename(draft.c_str(), target.c_str()) != 0) {
      refuse(path, "written");
    }
  } catch (...) {
    fs::remove(draft, ignored);
    throw;
  }
}

void write_file(const fs::path& path, std::string_view bytes) {
  write_file(path, [bytes](const Sink& sink) { sink(std::as_bytes(std::span(bytes))); });
}

}  // namespace sievelet::formats
