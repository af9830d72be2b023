#include "cli/check/output_path.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <distinit/log.hpp>
#include <stdexcept>
#include <utility>

#include "cli/check/files.hpp"
#include "support/entropy.hpp"
#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

/// The absolute path, without a slash or a dot at its end. A link at its end is not followed.
fs::path absolute_name(const std::string& path) {
  fs::path name = fs::current_path() / path;
  while (name.has_relative_path() && (!name.has_filename() || name.filename() == "."))
    name = name.parent_path();
  return name;
}

fs::path resolved_output(const std::string& path) {
  return absolute_name(weakly_canonical(detail::follow_symlinks(absolute_name(path))));
}

}  // namespace

std::vector<std::string> distinct_outputs(const std::vector<std::string>& paths,
                                          const fs::path& workspace) {
  std::vector<std::string> distinct;
  for (const std::string& path : paths) {
    const fs::path resolved = resolved_output(path);
    if (std::ranges::count(distinct, resolved, resolved_output) > 0) continue;
    for (const fs::path& needed : {fs::current_path(), workspace, temporary_folder()}) {
      if (!lies_within(weakly_canonical(needed), resolved)) continue;
      detail::fail_input(
          "--output: every run starts without {}, but the check needs {}. Name a file or folder "
          "that holds only what the program writes",
          in_quotes(path), in_quotes(needed.string()));
    }
    for (const std::string& other : paths) {
      if (resolved_output(other) == resolved || !lies_within(resolved, resolved_output(other)))
        continue;
      detail::fail_input("--output: {} lies within {}, which is compared whole; leave one out",
                         in_quotes(path), in_quotes(other));
    }
    distinct.push_back(path);
  }
  return distinct;
}

OutputPath::OutputPath(const std::string& path, const fs::path& spare_folder)
    : name_(path),
      named_(absolute_name(path)),
      link_target_(is_symlink(named_) ? read_symlink(named_) : fs::path()),
      path_(resolved_output(path)),
      saved_(path_.string() + ".before-check") {
  if (exists(saved_)) {
    detail::fail_input(
        "--output: another check, which runs or was killed, has moved {} to {}. Move it back or "
        "remove it",
        in_quotes(path), in_quotes(saved_.string()));
  }
  if (!exists(path_)) return;
  is_folder_ = is_directory(path_);
  if (!is_folder_ && !is_regular_file(path_)) {
    detail::fail_input(
        "--output: {} is not a regular file or a folder; name one that the program writes",
        in_quotes(path));
  }
  stamps_ = stamps_of(path_);
  make_copy(spare_folder);
  std::error_code error;
  fs::rename(path_, saved_, error);
  if (!error) {
    make_empty_folder();
    return;
  }
  close(copy_descriptor_);
  remove_tree(copy_.parent_path());
  detail::fail_input("--output: cannot rename {}: {}. Name a file in a writable folder",
                     in_quotes(path), error.message());
}

OutputPath::~OutputPath() {
  try {
    restore();
  } catch (const std::exception& error) {
    log(LogLevel::warn, error.what());
  }
  if (copy_descriptor_ >= 0) close(copy_descriptor_);
}

void OutputPath::restore() {
  if (std::exchange(has_tried_restoring_, true)) return;
  try {
    restore_file();
    restore_link();
  } catch (const std::exception& error) {
    const fs::path& earlier = is_intact(saved_) ? saved_ : copy_;
    detail::fail(ErrorKind::system, "--output: cannot put {} back as it was: {}{}",
                 in_quotes(named_.string()), error.what(),
                 is_intact(earlier) ? ". The earlier file is at " + earlier.string() : "");
  }
}

bool OutputPath::is_intact(const fs::path& file) const {
  return !copy_.empty() && stamps_of(file) == stamps_;
}

std::string OutputPath::backup_notice() const {
  if (copy_.empty()) return {};
  return fmt::format("Until the check ends, your output {} is {}, with a copy at {}\n",
                     is_folder_ ? "folder" : "file", saved_.string(), copy_.string());
}

bool OutputPath::take(const fs::path& destination) const {
  // A program that saves by renaming, or that empties its folder, puts its file in the link's
  // place.
  const fs::file_status status = symlink_status(named_);
  const bool has_lost_link = !link_target_.empty() && exists(status) && !is_symlink(status);
  const fs::path& written = has_lost_link ? named_ : path_;
  create_directories(destination.parent_path());
  const bool has_written = exists(written) && take_tree(written, destination) > 0;
  remove_tree(written);
  make_empty_folder();
  restore_link();
  return has_written;
}

void OutputPath::make_empty_folder() const {
  // The program may count on the folder, since the user had one. If it cannot be made, the program
  // reports that.
  std::error_code ignored;
  if (is_folder_) create_directories(path_, ignored);
}

void OutputPath::make_copy(const fs::path& spare_folder) {
  std::error_code error;
  for (const fs::path& parent : {temporary_folder(), spare_folder}) {
    const fs::path folder = parent / fmt::format("distinit-output-{:016x}", detail::random_bits());
    if (!create_directory(folder, error)) continue;
    permissions(folder, fs::perms::owner_all, error);
    // Under another name, so that a run which clears files of this kind does not find it.
    if (!error) error = copy_tree(path_, folder / "copy");
    if (!error) {
      copy_ = folder / "copy";
      copy_descriptor_ = open(copy_.c_str(), O_RDONLY | O_CLOEXEC);
      return;
    }
    fs::remove(folder);
  }
  detail::fail_input(
      "--output: cannot make a safety copy of {}: {}. Move the file away, or set TMPDIR to a "
      "folder with room",
      in_quotes(path_.string()), error.message());
}

void OutputPath::restore_link() const {
  std::error_code absent;
  if (link_target_.empty() || read_symlink(named_, absent) == link_target_) return;
  remove_tree(named_);
  create_directories(named_.parent_path());
  create_symlink(link_target_, named_);
}

void OutputPath::restore_file() const {
  remove_tree(path_);
  if (copy_.empty()) return;
  create_directories(path_.parent_path());
  // The original is preferred, for its owner and its hard links.
  if (!is_intact(saved_)) {
    const fs::path copy =
        is_folder_ ? copy_ : fs::path(fmt::format("/proc/self/fd/{}", copy_descriptor_));
    if (!have_same_sizes(stamps_of(copy), stamps_))
      throw std::runtime_error("the program has changed both the file and its copy");
    remove_tree(saved_);
    if (const std::error_code error = copy_tree(copy, saved_)) throw std::system_error(error);
  }
  fs::rename(saved_, path_);
  remove_tree(copy_.parent_path());
}

}  // namespace distinit::cli
