#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <system_error>

// Copying, moving and removing a tree: a file, or a folder with everything in it.

namespace distinit::cli {

struct FileStamp {
  std::uintmax_t size = 0;
  std::filesystem::file_time_type time{};

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// Every entry of a tree, by its path within the tree. Only regular files have a size and a time.
using FileStamps = std::map<std::filesystem::path, FileStamp>;

/// Empty if there is nothing at `tree`.
[[nodiscard]] FileStamps stamps_of(const std::filesystem::path& tree);

/// Ignores the times, which the file system of a copy may round.
[[nodiscard]] bool have_same_sizes(const FileStamps& first, const FileStamps& second);

/// Whether `path` is `folder` or lies below it. Both are canonical.
[[nodiscard]] bool lies_within(const std::filesystem::path& path,
                               const std::filesystem::path& folder);

/// Also copies permissions and modification times, and links within the tree as links. Leaves
/// nothing at `to` if it fails.
[[nodiscard]] std::error_code copy_tree(const std::filesystem::path& from,
                                        const std::filesystem::path& to);

/// Gives `to` the present content of `from`, so that no later run can change it. Files are moved
/// where that is enough, and a link to a file outside the tree is replaced by a copy of that file.
/// Returns the bytes in the files.
std::uintmax_t take_tree(const std::filesystem::path& from, const std::filesystem::path& to);

/// Removes read-only folders too. A link is removed, and not followed.
void remove_tree(const std::filesystem::path& tree);

}  // namespace distinit::cli
