#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "audit/record.hpp"

namespace distinit::cli {

/// What one run leaves behind.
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
  /// The folder that the tracer writes to.
  [[nodiscard]] std::filesystem::path steps() const { return folder / "steps"; }
};

/// The folder for the runs' files: the one to keep, else a new one that is removed with this.
class Workspace {
 public:
  /// With `for_other_hosts` a new one is in the current folder, which they are likelier to share.
  /// Throws if another check is using `keep`.
  Workspace(const std::optional<std::string>& keep, bool for_other_hosts);
  /// A new one within `parent`.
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

/// $TMPDIR, unless simulated hosts would not see it.
[[nodiscard]] std::filesystem::path temporary_folder();

/// At most the last `bytes` of a file; nothing if it cannot be read.
[[nodiscard]] std::string end_of_file(const std::filesystem::path& path, std::size_t bytes);

/// The last lines of a run's output, without the launcher's boilerplate that would crowd them out.
[[nodiscard]] std::string log_tail_of(std::string log);
[[nodiscard]] std::string log_tail_of(const RunFiles& files);

}  // namespace distinit::cli
