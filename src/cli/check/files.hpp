#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "audit/record.hpp"

namespace distinit::cli {

/// The paths of one run's files.
struct RunFiles {
  std::filesystem::path folder;
  /// The numbered traces that an earlier check has left in the folder.
  std::vector<std::filesystem::path> stale_traces{};

  [[nodiscard]] std::filesystem::path trace() const { return folder / detail::trace_file_name; }
  [[nodiscard]] std::filesystem::path log() const { return folder / "log.txt"; }
  /// The traces of the run's jobs, in their order. Each job renames the trace of the one before it.
  [[nodiscard]] std::vector<std::filesystem::path> traces() const;
  /// What the run wrote to the `--output` with this index.
  [[nodiscard]] std::filesystem::path output(std::size_t index) const;
  /// Where the ranks write under `--torch`.
  [[nodiscard]] std::filesystem::path tracer_folder() const { return folder / "tracer"; }
};

/// The folder that holds the runs' files.
///
/// With `--keep` it is the user's folder, which is locked against other checks. Otherwise it is a
/// new temporary folder, which the destructor removes.
class Workspace {
 public:
  /// With `for_other_hosts`, a temporary folder is made in the current folder, which other hosts
  /// are likelier to share than $TMPDIR. Throws if another check is using `keep`.
  Workspace(const std::optional<std::string>& keep, bool for_other_hosts);
  /// Makes a temporary folder within `parent`.
  explicit Workspace(const std::filesystem::path& parent);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Makes a run's folder. An earlier check's files are renamed, so that they are not mistaken for
  /// this one's.
  [[nodiscard]] RunFiles prepare(std::string_view name, std::size_t outputs) const;

 private:
  std::filesystem::path path_;
  bool is_kept_;
  int lock_ = -1;
};

/// $TMPDIR, or /tmp if simulated hosts would not see that folder.
[[nodiscard]] std::filesystem::path temporary_folder();

/// Writes a file that `check` itself needs, and makes its folder. Throws if that fails.
void write_helper_file(const std::filesystem::path& path, std::string_view text);

/// At most the last `bytes` of a file; nothing if it cannot be read.
[[nodiscard]] std::string end_of_file(const std::filesystem::path& path, std::size_t bytes);

/// The last lines of a run's output, without the launcher's boilerplate that would crowd them out.
[[nodiscard]] std::string log_tail_of(std::string log);
[[nodiscard]] std::string log_tail_of(const RunFiles& files);

}  // namespace distinit::cli
