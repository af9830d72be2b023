#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace distinit::test {

/// A fresh folder that simulated hosts see too. It is removed with its contents.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] std::string path(std::string_view name = "") const;

  /// Writes a file, making its folders, and returns its path.
  std::string write(std::string_view name, std::string_view content) const;

 private:
  std::filesystem::path root_;
};

[[nodiscard]] std::string read_file(const std::string& path);

}  // namespace distinit::test
