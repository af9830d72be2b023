#include "cli/check/file_trees.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/log.hpp>
#include <fstream>
#include <iterator>
#include <optional>
#include <stdexcept>
#include <vector>

#include "support/fail.hpp"
#include "support/file_size_signal.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

/// A list, so that the folder may change while the caller goes through it.
std::vector<fs::path> entries_of(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

void copy_entry(const fs::path& from, const fs::path& to) {
  if (is_directory(from)) {
    create_directory(to);
    for (const fs::path& entry : entries_of(from)) {
      if (is_symlink(entry)) {
        copy_symlink(entry, to / entry.filename());
      } else {
        copy_entry(entry, to / entry.filename());
      }
    }
    permissions(to, status(from).permissions());
  } else {
    copy_file(from, to, fs::copy_options::overwrite_existing);
  }
  std::error_code ignored;
  last_write_time(to, last_write_time(from, ignored), ignored);
}

std::uintmax_t take_file(const fs::path& from, const fs::path& to, bool may_move) {
  // A linked file is copied and not moved, since the next run may write to it by its other name.
  std::error_code error;
  if (may_move && !is_symlink(from) && hard_link_count(from) == 1) {
    fs::rename(from, to, error);
    if (!error) return file_size(to);
  }
  if (error = copy_tree(from, to); error) {
    detail::fail(ErrorKind::system, "cannot move {} to {}: {}", in_quotes(from.string()),
                 in_quotes(to.string()), error.message());
  }
  return file_size(to);
}

/// `root` is the canonical path of the whole tree.
std::uintmax_t take_entry(const fs::path& from, const fs::path& to, const fs::path& root,
                          bool may_move) {
  if (is_regular_file(from)) return take_file(from, to, may_move);
  if (!is_directory(from)) {
    detail::fail_input("--output: the program made {}, which is neither a file nor a folder",
                       in_quotes(from.string()));
  }
  create_directory(to);
  std::uintmax_t bytes = 0;
  for (const fs::path& entry : entries_of(from)) {
    std::error_code is_dangling;
    if (is_symlink(entry) && (!exists(entry, is_dangling) || lies_within(canonical(entry), root))) {
      copy_symlink(entry, to / entry.filename());
    } else if (is_symlink(entry) && is_directory(entry)) {
      detail::fail_input(
          "--output: the program made {}, a link to a folder outside its output. In place of the "
          "output folder, name the link's target and the other files that count, each with an "
          "--output of its own",
          in_quotes(entry.string()));
    } else {
      bytes += take_entry(entry, to / entry.filename(), root, may_move);
    }
  }
  return bytes;
}

FileStamp stamp_of(const fs::path& entry, fs::file_status status) {
  if (!is_regular_file(status)) return {.type = status.type()};
  return {status.type(), file_size(entry), last_write_time(entry)};
}

FileStamp stamp_in(const FileStamps& stamps, const fs::path& name) {
  const auto found = stamps.find(name);
  return found == stamps.end() ? FileStamp{} : found->second;
}

fs::path entry_in(const fs::path& tree, const fs::path& name) {
  return name.empty() ? tree : tree / name;
}

/// Whether one of two files is the start of the other.
bool agree_until_one_ends(const fs::path& one, const fs::path& other) {
  std::ifstream first(one, std::ios::binary);
  std::ifstream second(other, std::ios::binary);
  const std::istreambuf_iterator<char> end;
  const auto [in_first, in_second] =
      std::mismatch(std::istreambuf_iterator(first), end, std::istreambuf_iterator(second), end);
  return first && second && (in_first == end || in_second == end);
}

/// `earlier` is the copy of `entry`, and `type` is its type.
void repair_entry(const fs::path& entry, const fs::path& earlier, fs::file_type type) {
  const fs::file_status status = symlink_status(entry);
  if (type == fs::file_type::regular && is_regular_file(status) &&
      agree_until_one_ends(entry, earlier)) {
    // Writing in place keeps the file's owner and its hard links.
    if (file_size(entry) < file_size(earlier)) copy_entry(earlier, entry);
    return;
  }
  const fs::path destination = exists(status) ? detail::free_numbered_name(entry) : entry;
  if (type == fs::file_type::symlink) {
    copy_symlink(earlier, destination);
  } else if (const std::error_code error = copy_tree(earlier, destination)) {
    throw std::system_error(error);
  }
  if (destination == entry) return;
  log(LogLevel::warn,
      fmt::format("--output: {} was rewritten during the check. Its earlier version is now {}",
                  in_quotes(entry.string()), in_quotes(destination.string())));
}

}  // namespace

FileStamps stamps_of(const fs::path& tree) {
  std::error_code absent;
  const fs::file_status tree_status = status(tree, absent);
  if (!exists(tree_status)) return {};
  FileStamps stamps{{"", stamp_of(tree, tree_status)}};
  if (!is_directory(tree_status)) return stamps;
  for (const auto& entry : fs::recursive_directory_iterator(tree))
    stamps[entry.path().lexically_relative(tree)] = stamp_of(entry, entry.symlink_status());
  return stamps;
}

bool lies_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

std::error_code copy_tree(const fs::path& from, const fs::path& to) {
  const detail::FileSizeSignalGuard guard;
  try {
    copy_entry(from, to);
    return {};
  } catch (const fs::filesystem_error& error) {
    remove_tree(to);
    return error.code();
  }
}

void repair_tree(const fs::path& tree, const TreeCopy& copy) {
  const FileStamps in_tree = is_symlink(tree) ? FileStamps() : stamps_of(tree);
  const FileStamps in_copy = stamps_of(copy.path);
  std::optional<fs::path> lost;
  // A folder is repaired with everything in it, and its entries follow it in the stamps.
  std::optional<fs::path> repaired;
  for (const auto& [name, copied] : copy.stamps) {
    const FileStamp before = stamp_in(copy.stamps_of_original, name);
    const FileStamp now = stamp_in(in_tree, name);
    if (now == before) continue;
    if (stamp_in(in_copy, name) != copied) {
      if (now.size <= before.size) lost = entry_in(tree, name);
    } else if (!repaired || !lies_within(name, *repaired)) {
      repair_entry(entry_in(tree, name), entry_in(copy.path, name), copied.type);
      repaired = name;
    }
  }
  if (!lost) return;
  throw std::runtime_error(
      fmt::format("the program has changed both {} and its copy", in_quotes(lost->string())));
}

std::uintmax_t take_tree(const fs::path& from, const fs::path& to) {
  return take_entry(from, to, canonical(from), /*may_move=*/!is_symlink(from));
}

void remove_tree(const fs::path& tree) {
  std::error_code ignored;
  const fs::file_status tree_status = symlink_status(tree, ignored);
  if (!exists(tree_status)) return;
  if (is_directory(tree_status)) {
    permissions(tree, fs::perms::owner_all, fs::perm_options::add, ignored);
    for (const fs::path& entry : entries_of(tree)) remove_tree(entry);
  }
  fs::remove(tree);
}

}  // namespace distinit::cli
