#include "cli/check/output_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <distinit/log.hpp>
#include <stdexcept>
#include <utility>

#include "cli/check/files.hpp"
#include "support/entropy.hpp"
#include "support/fail.hpp"
#include "support/file_size_signal.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

namespace fs = std::filesystem;
using detail::in_quotes;

/// Also copies the permissions and the modification time. Leaves nothing at `to` if it fails.
std::error_code copy_with_metadata(const fs::path& from, const fs::path& to) {
  const detail::FileSizeSignalGuard guard;
  std::error_code error;
  copy_file(from, to, fs::copy_options::overwrite_existing, error);
  std::error_code ignored;
  if (error) {
    fs::remove(to, ignored);
  } else {
    last_write_time(to, last_write_time(from, ignored), ignored);
  }
  return error;
}

void move_file(const fs::path& from, const fs::path& to) {
  // What a link leads to may be written again by the next run.
  std::error_code error;
  if (!is_symlink(from) && hard_link_count(from) == 1) {
    fs::rename(from, to, error);
    if (!error) return;
  }
  if (error = copy_with_metadata(from, to); error) {
    detail::fail(ErrorKind::system, "cannot move {} to {}: {}", in_quotes(from.string()),
                 in_quotes(to.string()), error.message());
  }
  fs::remove(from);
}

}  // namespace

OutputFile::OutputFile(const std::string& path, const fs::path& spare_folder)
    : named_(fs::current_path() / path),
      link_target_(is_symlink(named_) ? read_symlink(named_) : fs::path()),
      path_(weakly_canonical(detail::follow_symlinks(named_))),
      saved_(path_.string() + ".before-check") {
  if (exists(saved_)) {
    detail::fail_input(
        "--output: another check, which runs or was killed, has moved {} to {}. Move it back or "
        "remove it",
        in_quotes(path), in_quotes(saved_.string()));
  }
  if (!exists(path_)) return;
  if (!is_regular_file(path_)) {
    detail::fail_input("--output: {} is not a regular file; name a file that the program writes",
                       in_quotes(path));
  }
  size_ = file_size(path_);
  time_ = last_write_time(path_);
  make_copy(spare_folder);
  std::error_code error;
  fs::rename(path_, saved_, error);
  if (!error) return;
  close(copy_descriptor_);
  remove_all(copy_.parent_path());
  detail::fail_input("--output: cannot rename {}: {}. Name a file in a writable folder",
                     in_quotes(path), error.message());
}

OutputFile::~OutputFile() {
  try {
    restore();
  } catch (const std::exception& error) {
    log(LogLevel::warn, error.what());
  }
  if (copy_descriptor_ >= 0) close(copy_descriptor_);
}

void OutputFile::restore() {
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

bool OutputFile::is_intact(const fs::path& file) const {
  std::error_code absent;
  return file_size(file, absent) == size_ && last_write_time(file, absent) == time_;
}

std::string OutputFile::backup_notice() const {
  if (copy_.empty()) return {};
  return fmt::format("Until the check ends, your output file is {}, with a copy at {}\n",
                     saved_.string(), copy_.string());
}

bool OutputFile::take(const fs::path& destination) const {
  // A program that saves by renaming, or that empties its folder, puts its file in the link's
  // place.
  const bool has_lost_link = !link_target_.empty() && is_regular_file(symlink_status(named_));
  const fs::path& written = has_lost_link ? named_ : path_;
  if (is_directory(written)) {
    detail::fail_input("--output: the program made the folder {}; name a file in it",
                       in_quotes(written.string()));
  }
  const bool has_written = is_regular_file(written);
  if (has_written) {
    create_directories(destination.parent_path());
    move_file(written, destination);
  }
  restore_link();
  return has_written && file_size(destination) > 0;
}

void OutputFile::make_copy(const fs::path& spare_folder) {
  std::error_code error;
  for (const fs::path& parent : {temporary_folder(), spare_folder}) {
    const fs::path folder = parent / fmt::format("distinit-output-{:016x}", detail::random_bits());
    if (!create_directory(folder, error)) continue;
    permissions(folder, fs::perms::owner_all, error);
    // Under another name, so that a run which clears files of this kind does not find it.
    if (!error) error = copy_with_metadata(path_, folder / "copy");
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

void OutputFile::restore_link() const {
  std::error_code absent;
  if (link_target_.empty() || read_symlink(named_, absent) == link_target_) return;
  fs::remove(named_);
  create_directories(named_.parent_path());
  create_symlink(link_target_, named_);
}

void OutputFile::restore_file() const {
  if (is_regular_file(path_)) fs::remove(path_);
  if (copy_.empty()) return;
  create_directories(path_.parent_path());
  // The original is preferred, for its owner and its hard links.
  if (!is_intact(saved_)) {
    const fs::path copy = fmt::format("/proc/self/fd/{}", copy_descriptor_);
    std::error_code absent;
    if (file_size(copy, absent) != size_)
      throw std::runtime_error("the program has changed both the file and its copy");
    fs::remove(saved_);
    if (const std::error_code error = copy_with_metadata(copy, saved_))
      throw std::system_error(error);
  }
  fs::rename(saved_, path_);
  remove_all(copy_.parent_path());
}

}  // namespace distinit::cli
