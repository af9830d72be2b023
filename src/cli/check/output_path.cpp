#include "cli/check/output_path.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <distinit/log.hpp>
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

/// Where an entry itself lies. Only the links that lead to its folder are followed.
fs::path place_of(const fs::path& entry) {
  return weakly_canonical(entry.parent_path()) / entry.filename();
}

/// Whether `path` is, or is reached through, an entry of the canonical `folder`.
bool leads_through(const std::string& path, const fs::path& folder) {
  for (fs::path step = absolute_name(path); step.has_relative_path(); step = step.parent_path()) {
    if (step.filename() != ".." && lies_within(place_of(step).parent_path(), folder)) return true;
  }
  return lies_within(resolved_output(path), folder);
}

/// The folder of `entry` was resolved when the check began. If a run has since made it a link, what
/// lies behind that link is not ours to remove.
bool is_in_place(const fs::path& entry) { return place_of(entry) == entry; }

void require_in_place(const fs::path& entry) {
  if (is_in_place(entry)) return;
  detail::fail_input(
      "--output: the program made a link through which {} now leads to {}, and that is left alone. "
      "Name the output by a path without that link",
      in_quotes(entry.string()), in_quotes(place_of(entry).string()));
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
      const fs::path folder = resolved_output(other);
      if (folder == resolved || !leads_through(path, folder)) continue;
      detail::fail_input("--output: {} lies within {}, which is compared whole; leave one out",
                         in_quotes(path), in_quotes(other));
    }
    distinct.push_back(path);
  }
  return distinct;
}

OutputPath::OutputPath(const std::string& path, const fs::path& spare_folder)
    : name_(path),
      named_(place_of(absolute_name(path))),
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
  copy_.stamps_of_original = stamps_of(path_);
  make_copy(spare_folder);
  std::error_code error;
  fs::rename(path_, saved_, error);
  if (!error) {
    make_empty_folders();
    return;
  }
  close(copy_descriptor_);
  remove_tree(copy_.path.parent_path());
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
    const bool is_saved = stamps_of(saved_) == copy_.stamps_of_original;
    const bool has_earlier =
        !copy_.path.empty() && (is_saved || stamps_of(copy_.path) == copy_.stamps);
    const fs::path& earlier = is_saved ? saved_ : copy_.path;
    detail::fail(ErrorKind::system, "--output: cannot put {} back as it was: {}{}",
                 in_quotes(named_.string()), error.what(),
                 has_earlier ? ". The earlier file is at " + earlier.string() : "");
  }
}

std::string OutputPath::backup_notice() const {
  if (copy_.path.empty()) return {};
  return fmt::format("Until the check ends, your output {} is {}, with a copy at {}\n",
                     is_folder_ ? "folder" : "file", saved_.string(), copy_.path.string());
}

bool OutputPath::take(const fs::path& destination) const {
  require_in_place(named_);
  require_in_place(path_);
  // A program that saves by renaming, or that empties its folder, puts its file in the link's
  // place.
  const fs::file_status status = symlink_status(named_);
  const bool has_lost_link = !link_target_.empty() && exists(status) && !is_symlink(status);
  const fs::path& written = has_lost_link ? named_ : path_;
  create_directories(destination.parent_path());
  const bool has_written = exists(written) && take_tree(written, destination) > 0;
  remove_tree(written);
  make_empty_folders();
  restore_link();
  return has_written;
}

void OutputPath::make_empty_folders() const {
  // The program may count on the folders, since the user had them. If one cannot be made, the
  // program reports that.
  std::error_code ignored;
  for (const auto& [name, stamp] : copy_.stamps_of_original) {
    if (stamp.type == fs::file_type::directory) create_directories(path_ / name, ignored);
  }
}

void OutputPath::make_copy(const fs::path& spare_folder) {
  std::error_code error;
  for (const fs::path& parent : {temporary_folder(), spare_folder}) {
    const fs::path folder = parent / fmt::format("distinit-output-{:016x}", detail::random_bits());
    if (!create_directory(folder, error)) continue;
    permissions(folder, fs::perms::owner_all, error);
    // The copy has another name, so that a run which deletes files by their name does not find it.
    if (!error) error = copy_tree(path_, folder / "copy");
    if (!error) {
      copy_.path = folder / "copy";
      copy_.stamps = stamps_of(copy_.path);
      copy_descriptor_ = open(copy_.path.c_str(), O_RDONLY | O_CLOEXEC);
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
  require_in_place(named_);
  remove_tree(named_);
  create_directories(named_.parent_path());
  create_symlink(link_target_, named_);
}

void OutputPath::restore_file() const {
  if (copy_.path.empty()) {
    if (is_in_place(path_)) remove_tree(path_);
    return;
  }
  require_in_place(path_);
  remove_tree(path_);
  create_directories(path_.parent_path());
  // Another process may have the original open, and may have added to it.
  if (exists(symlink_status(saved_))) fs::rename(saved_, path_);
  TreeCopy readable = copy_;
  if (!is_folder_) readable.path = fmt::format("/proc/self/fd/{}", copy_descriptor_);
  repair_tree(path_, readable);
  remove_tree(copy_.path.parent_path());
}

OutputPaths::~OutputPaths() {
  while (!all.empty()) all.pop_back();
}

void OutputPaths::restore() {
  std::for_each(all.rbegin(), all.rend(), [](OutputPath& output) { output.restore(); });
}

}  // namespace distinit::cli
