#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <system_error>

// Copies, moves and removes trees, for `check --output`, which must keep each run's output and
// restore the user's own. A tree is a file, or a folder with everything in it.

namespace distinit::cli {

/// Enough of a file's metadata to notice that the file has changed.
struct FileStamp {
  std::filesystem::file_type type = std::filesystem::file_type::not_found;
  std::uintmax_t size = 0;
  std::filesystem::file_time_type time{};

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// Every entry of a tree, by its path within the tree, which is empty for the tree itself. Only
/// regular files have a size and a time.
using FileStamps = std::map<std::filesystem::path, FileStamp>;

/// Empty if there is nothing at `tree`.
[[nodiscard]] FileStamps stamps_of(const std::filesystem::path& tree);

/// Whether `path` is `folder` or lies below it. Both are canonical.
[[nodiscard]] bool lies_within(const std::filesystem::path& path,
                               const std::filesystem::path& folder);

/// Also copies permissions and modification times, and links within the tree as links. Leaves
/// nothing at `to` if it fails.
[[nodiscard]] std::error_code copy_tree(const std::filesystem::path& from,
                                        const std::filesystem::path& to);

/// A safety copy, with the stamps from the time when it was made.
struct TreeCopy {
  std::filesystem::path path;
  FileStamps stamps;
  FileStamps stamps_of_original;
};

/// Restores from `copy` each entry of `tree` that is missing or was cut short, and removes nothing.
/// A file that has only grown is left alone. If a file was rewritten, its earlier version is put
/// next to it, with a warning. Throws at the end if an entry is damaged in the copy too.
void repair_tree(const std::filesystem::path& tree, const TreeCopy& copy);

/// Gives `to` the present content of `from`, so that no later run can change it. Files are moved
/// where that is enough, and a link to a file outside the tree is replaced by a copy of that file.
/// Returns the bytes in the files.
std::uintmax_t take_tree(const std::filesystem::path& from, const std::filesystem::path& to);

/// Removes read-only folders too. A link is removed, and not followed.
void remove_tree(const std::filesystem::path& tree);

}  // namespace distinit::cli
