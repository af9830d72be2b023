#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "trace/line.hpp"

namespace distinit::cli {

/// What has been read from a trace so far, apart from its records.
struct TraceSummary {
  TraceHeader header{};
  std::uint64_t records = 0;
  std::uint64_t steps = 0;
  /// Those of them that `skip_to` has left out.
  std::uint64_t skipped_records = 0;
  std::uint64_t skipped_steps = 0;
  std::int64_t last_step = 0;
  /// False for a run that failed or was killed.
  bool finished = false;
  std::optional<Divergence> divergence{};
  std::optional<Record> first_non_finite{};

  [[nodiscard]] bool is_empty() const { return records == 0 && !divergence; }
  [[nodiscard]] std::uint64_t compared_records() const { return records - skipped_records; }
  [[nodiscard]] std::uint64_t compared_steps() const { return steps - skipped_steps; }
};

/// The position of a record. It ascends through a trace, and does not depend on the layout.
struct Position {
  /// How often the step number has fallen, as it does if a program counts anew in each epoch.
  std::uint64_t pass = 0;
  std::int64_t step = 0;
  std::int64_t call = 0;
  int leaf = 0;

  friend auto operator<=>(const Position&, const Position&) = default;
};

/// Streams a trace's records. Throws an input error that names the line if the trace is damaged.
class TraceReader {
 public:
  static constexpr std::size_t max_line_bytes = std::size_t{16} << 20U;

  /// Starts at the first record.
  TraceReader(std::unique_ptr<std::istream> input, std::string name);

  /// `path` is a trace, or the folder that holds it.
  [[nodiscard]] static TraceReader open(const std::filesystem::path& path);
  [[nodiscard]] static std::filesystem::path file_at(const std::filesystem::path& path);

  [[nodiscard]] bool at_end() const { return at_end_; }
  [[nodiscard]] const Record& record() const { return line_.record; }
  [[nodiscard]] const Position& position() const { return position_; }
  [[nodiscard]] const TraceSummary& summary() const { return summary_; }

  void advance();
  /// If an adapter wrote this trace and counted from 0, while `other` counts from 1, this one is
  /// read as counting from 1 too. Call it before the first `advance`.
  void count_steps_like(const TraceReader& other);
  /// Advances to the first record of `step` or a later one.
  void skip_to(std::int64_t step);

 private:
  /// The next line that is not blank. It lasts until the next call.
  std::optional<std::string_view> next_line();
  bool read_more();
  void read_header();
  void take_record();
  /// Returns whether the line is a record.
  bool take(TraceLine line);
  [[noreturn]] void fail_damaged(std::string_view reason) const;

  std::unique_ptr<std::istream> input_;
  std::string name_;
  std::string buffer_;
  std::size_t consumed_ = 0;
  std::uint64_t line_number_ = 0;
  bool line_is_cut_ = false;

  TensorLine line_;
  Position position_;
  TraceSummary summary_;
  bool at_end_ = false;
  bool adds_one_to_steps_ = false;
};

}  // namespace distinit::cli
