#pragma once

#include <filesystem>
#include <string_view>
#include <system_error>

// File operations that lose no data, even if several processes use one file name.

namespace distinit::detail {

/// Writes all of `bytes`. Passing `ulimit -f` is an error like a full disk, and raises no signal.
[[nodiscard]] std::error_code write_all(int file, std::string_view bytes);

/// Creates or overwrites the file at `path`.
[[nodiscard]] std::error_code write_file(const std::filesystem::path& path, std::string_view bytes);

/// The first of PATH.1, PATH.2 and so on that is not taken.
[[nodiscard]] std::filesystem::path free_numbered_name(const std::filesystem::path& path);

/// Renames whatever is at `path` to its `free_numbered_name`. A process that has the file open goes
/// on writing to it.
[[nodiscard]] std::error_code set_aside(const std::filesystem::path& path);

/// Creates an empty file for writing, and locks it against other processes until it is closed. A
/// file that a dead process left at `path` is replaced. If a live process holds the lock, this
/// waits if `waits` is set, and otherwise fails with EAGAIN. Returns -1 and sets errno on failure.
[[nodiscard]] int create_locked(const std::filesystem::path& path, bool waits);

/// The file that `path` leads to through symbolic links. That file need not exist yet.
[[nodiscard]] std::filesystem::path follow_symlinks(std::filesystem::path path);

/// Whether `path` still names the open `file`.
[[nodiscard]] bool is_file_at(int file, const std::filesystem::path& path);

}  // namespace distinit::detail
