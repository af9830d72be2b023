// File operations that lose no data, even if several processes use one file name.

#include "support/safe_files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "support/file_size_signal.hpp"

namespace distinit::detail {
namespace {

std::error_code error_in_errno() { return {errno, std::generic_category()}; }

/// Returns false if another process holds the lock. Unlike flock(), this lock does not pass to
/// forked children. On a file system without locks, it returns true.
bool take_file_lock(int file, bool waits) {
  struct flock whole_file{};
  whole_file.l_type = F_WRLCK;
  while (fcntl(file, waits ? F_SETLKW : F_SETLK, &whole_file) != 0) {
    if (errno != EINTR) return errno != EAGAIN && errno != EACCES;
  }
  return true;
}

}  // namespace

std::error_code write_all(int file, std::string_view bytes) {
  const FileSizeSignalGuard guard;
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return error_in_errno();
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return {};
}

std::error_code write_file(const std::filesystem::path& path, std::string_view bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return error_in_errno();
  const std::error_code error = write_all(file, bytes);
  return close(file) != 0 && !error ? error_in_errno() : error;
}

std::filesystem::path free_numbered_name(const std::filesystem::path& path) {
  for (int number = 1;; ++number) {
    std::filesystem::path name = fmt::format("{}.{}", path.string(), number);
    if (struct stat taken{}; lstat(name.c_str(), &taken) != 0) return name;
  }
}

std::error_code set_aside(const std::filesystem::path& path) {
  if (struct stat earlier{}; lstat(path.c_str(), &earlier) != 0) return {};
  for (;;) {
    // rename() overwrites, so the name is first reserved against other processes.
    const std::filesystem::path name = free_numbered_name(path);
    const int reserved = open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (reserved < 0 && errno == EEXIST) continue;
    if (reserved < 0) return error_in_errno();
    close(reserved);
    if (std::rename(path.c_str(), name.c_str()) == 0) return {};
    const std::error_code error = error_in_errno();
    unlink(name.c_str());
    return error == std::errc::no_such_file_or_directory ? std::error_code() : error;
  }
}

int create_locked(const std::filesystem::path& path, bool waits) {
  for (;;) {
    int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    const bool is_new = file >= 0;
    if (!is_new && errno != EEXIST) return -1;
    if (!is_new) file = open(path.c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) {
      // The name is a symbolic link, or a file that we may not write. Remove it and try again.
      if (errno == ENOENT || unlink(path.c_str()) == 0) continue;
      return -1;
    }
    const bool is_locked = take_file_lock(file, waits);
    // The lock's previous holder may have renamed or removed the file meanwhile.
    const bool is_ours = is_locked && is_file_at(file, path);
    if (is_ours && is_new) return file;
    int error = is_locked ? 0 : EAGAIN;
    if (is_ours && unlink(path.c_str()) != 0) error = errno;
    close(file);
    errno = error;
    if (error != 0) return -1;
  }
}

std::filesystem::path follow_symlinks(std::filesystem::path path) {
  constexpr int max_links = 40;  // The kernel's limit, which ends a loop of links.
  std::error_code absent;
  for (int links = 0; links < max_links && is_symlink(path, absent); ++links)
    path = path.parent_path() / read_symlink(path);
  return path;
}

bool is_file_at(int file, const std::filesystem::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace distinit::detail
