#include "cli/check/file_trees.hpp"

#include <algorithm>
#include <vector>

#include "support/fail.hpp"
#include "support/file_size_signal.hpp"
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
  // What a link leads to may be written again by the next run.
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
          "--output: the program made {}, a link to a folder outside its output. Name the files "
          "and folders that count, each with an --output of its own",
          in_quotes(entry.string()));
    } else {
      bytes += take_entry(entry, to / entry.filename(), root, may_move);
    }
  }
  return bytes;
}

}  // namespace

FileStamps stamps_of(const fs::path& tree) {
  std::error_code error;
  if (is_regular_file(tree, error)) return {{".", {file_size(tree), last_write_time(tree)}}};
  if (!is_directory(tree, error)) return {};
  FileStamps stamps{{"", {}}};
  for (const auto& entry : fs::recursive_directory_iterator(tree)) {
    FileStamp& stamp = stamps[entry.path().lexically_relative(tree)];
    if (is_regular_file(entry.symlink_status()))
      stamp = {entry.file_size(), entry.last_write_time()};
  }
  return stamps;
}

bool have_same_sizes(const FileStamps& first, const FileStamps& second) {
  return std::ranges::equal(first, second, [](const auto& one, const auto& other) {
    return one.first == other.first && one.second.size == other.second.size;
  });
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

std::uintmax_t take_tree(const fs::path& from, const fs::path& to) {
  return take_entry(from, to, canonical(from), /*may_move=*/!is_symlink(from));
}

void remove_tree(const fs::path& tree) {
  std::error_code ignored;
  const fs::file_status own = symlink_status(tree, ignored);
  if (!exists(own)) return;
  if (is_directory(own)) {
    permissions(tree, fs::perms::owner_all, fs::perm_options::add, ignored);
    for (const fs::path& entry : entries_of(tree)) remove_tree(entry);
  }
  fs::remove(tree);
}

}  // namespace distinit::cli
