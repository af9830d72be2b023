#pragma once

#include <filesystem>
#include <list>
#include <string>
#include <vector>

#include "cli/check/file_trees.hpp"

namespace distinit::cli {

/// The paths of `--output`, each of them once. Throws if one lies within another, or holds a folder
/// that the check needs, such as `workspace`.
[[nodiscard]] std::vector<std::string> distinct_outputs(const std::vector<std::string>& paths,
                                                        const std::filesystem::path& workspace);

/// Protects one file or folder of `--output` while the runs write to its path.
///
/// The constructor renames the user's original to PATH.before-check, so that each run starts
/// without it. It also makes a copy elsewhere, in case a run empties the folder around the
/// original. After each run, `take` moves away what the run wrote. In the end, `restore` puts the
/// original back.
class OutputPath {
 public:
  /// The copy is in the temporary folder or, if that has no room, in `spare_folder`.
  OutputPath(const std::string& path, const std::filesystem::path& spare_folder);
  OutputPath(const OutputPath&) = delete;
  OutputPath& operator=(const OutputPath&) = delete;
  ~OutputPath();

  /// As the user gave it.
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Puts the user's file back, or throws. Without this call the destructor tries, and only warns.
  void restore();

  /// Says where the user's file is, for those who kill the check. Empty if there was none.
  [[nodiscard]] std::string backup_notice() const;

  /// Moves what a run wrote to `destination`. Returns false if it wrote nothing.
  [[nodiscard]] bool take(const std::filesystem::path& destination) const;

 private:
  void make_copy(const std::filesystem::path& spare_folder);
  void make_empty_folders() const;
  void restore_link() const;
  void restore_file() const;

  std::string name_;
  /// The absolute path with its folder resolved. It may itself be a symbolic link.
  std::filesystem::path named_;
  /// Empty unless `named_` is a symbolic link.
  std::filesystem::path link_target_;
  /// The path with all links resolved.
  std::filesystem::path path_;
  /// PATH.before-check.
  std::filesystem::path saved_;
  /// The copy's path is empty if there was no original.
  TreeCopy copy_;
  /// Keeps the copy of a file readable even if a run removes it.
  int copy_descriptor_ = -1;
  bool is_folder_ = false;
  bool has_tried_restoring_ = false;
};

/// All outputs of a check. They are put back in reverse order, since the path of one may lead
/// through a link in an earlier one.
struct OutputPaths {
  ~OutputPaths();
  void restore();

  std::list<OutputPath> all;
};

}  // namespace distinit::cli
