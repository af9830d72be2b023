#pragma once

#include <filesystem>
#include <string>

namespace distinit::cli {

/// The file of `--output`. Every run starts without it, and in the end it is as it was found.
/// Meanwhile it is renamed to FILE.before-check, with a copy elsewhere in case a run empties its
/// folder.
class OutputFile {
 public:
  /// The copy is in the temporary folder or, if that has no room, in `spare_folder`.
  OutputFile(const std::string& path, const std::filesystem::path& spare_folder);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  /// Puts the user's file back, or throws. Without this call the destructor tries, and only warns.
  void restore();

  /// Says where the user's file is, for those who kill the check. Empty if there was none.
  [[nodiscard]] std::string backup_notice() const;

  /// Moves what a run wrote to `destination`. Returns false if it wrote nothing.
  [[nodiscard]] bool take(const std::filesystem::path& destination) const;

 private:
  void make_copy(const std::filesystem::path& spare_folder);
  [[nodiscard]] bool is_intact(const std::filesystem::path& file) const;
  void restore_link() const;
  void restore_file() const;

  std::filesystem::path named_;
  /// Empty unless `named_` is a symbolic link.
  std::filesystem::path link_target_;
  std::filesystem::path path_;
  std::filesystem::path saved_;
  /// Empty if there was no file.
  std::filesystem::path copy_;
  /// Keeps the copy readable even if a run removes it.
  int copy_descriptor_ = -1;
  /// The original size and modification time, which show whether a run has written to the file.
  std::uintmax_t size_ = 0;
  std::filesystem::file_time_type time_{};
  bool has_tried_restoring_ = false;
};

}  // namespace distinit::cli
