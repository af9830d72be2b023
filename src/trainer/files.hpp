#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>

namespace trainer {

/// Throws, with the reason, if `path` cannot be read.
[[nodiscard]] std::ifstream open_for_reading(const std::string& path);

/// Replaces a file atomically. The bytes go to PATH.partial until `commit`, so that a kill, a crash
/// or a full disk leaves the old file whole. A lock serialises processes that replace the same
/// file. Every call throws if the system refuses.
class ReplacementFile {
 public:
  explicit ReplacementFile(const std::string& path);
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;
  ~ReplacementFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  [[noreturn]] void fail(int error) const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
};

/// Throws now if `path` cannot be replaced, before hours of training depend on it. Changes no file.
void require_writable(const std::string& path);

}  // namespace trainer
