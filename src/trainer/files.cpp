// Opens the input files of distinit-train, and replaces its checkpoint atomically: the bytes go to
// a locked PATH.partial, which is then renamed.

#include "files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "refuse.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace trainer {
namespace {

using distinit::detail::system_message;

/// Follows symbolic links, so that the file is replaced and the links stay. The file need not
/// exist.
std::filesystem::path file_to_replace(const std::string& path) {
  std::filesystem::path file = distinit::detail::follow_symlinks(path);
  if (std::error_code absent; exists(file, absent) && !is_regular_file(file)) {
    refuse("cannot write '{}': it is a folder or a device; name a file", path);
  }
  return file;
}

/// Makes a rename durable, on the file systems that support it.
void sync_folder_of(const std::filesystem::path& file) {
  const int folder = ::open((file.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  ::fsync(folder);
  ::close(folder);
}

}  // namespace

std::ifstream open_for_reading(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    refuse("cannot read '{}': {}; check the path on this host", path, system_message(errno));
  if (std::filesystem::is_directory(path)) refuse("'{}' is a folder; name a file in it", path);
  return file;
}

ReplacementFile::ReplacementFile(const std::string& path)
    : path_(file_to_replace(path)), partial_(path_.string() + ".partial") {
  descriptor_ = distinit::detail::create_locked(partial_, /*waits=*/true);
  if (descriptor_ < 0) {
    refuse("cannot write '{}': {}; choose a folder that this host can write to", path,
           system_message(errno));
  }
  if (struct stat earlier{}; ::stat(path_.c_str(), &earlier) == 0)
    ::fchmod(descriptor_, earlier.st_mode);
}

ReplacementFile::~ReplacementFile() {
  if (descriptor_ < 0) return;
  ::unlink(partial_.c_str());
  ::close(descriptor_);
}

void ReplacementFile::write(std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (const auto error = distinit::detail::write_all(descriptor_, text)) fail(error.value());
}

void ReplacementFile::commit() {
  // A network file system may report a full disk only now.
  if (::fsync(descriptor_) != 0) fail(errno);
  // Another user's job may have replaced the file, whose lock it could not test.
  if (!distinit::detail::is_file_at(descriptor_, partial_)) fail(EBUSY);
  // Closing ends the lock, so it comes last.
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail(errno);
  ::close(std::exchange(descriptor_, -1));
  sync_folder_of(path_);
}

void ReplacementFile::fail(int error) const {
  throw distinit::Error(
      distinit::ErrorKind::system,
      fmt::format("cannot write '{}': {}; an earlier file of that name is untouched. {}",
                  path_.string(), system_message(error),
                  error == EFBIG ? "Raise ulimit -f" : "Make room or choose another disk"));
}

void require_writable(const std::string& path) { const ReplacementFile trial(path); }

}  // namespace trainer
