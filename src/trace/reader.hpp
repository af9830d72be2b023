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
  /// How many of those records and steps `skip_to` has left out.
  std::uint64_t skipped_records = 0;
  std::uint64_t skipped_steps = 0;
  std::int64_t last_step = 0;
  /// False for a run that failed or was killed.
  bool finished = false;
  std::optional<Divergence> divergence{};
  std::optional<Record> first_non_finite{};
  std::optional<Origin> origin{};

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

/// Reads a trace one record at a time, in constant memory.
///
/// The reader stands at one record until `advance` moves it to the next. The lines between records,
/// such as the header and the end, are collected in `summary`. A damaged trace throws an input
/// error that names the line. Only a last line that is cut short is dropped, as a killed run leaves
/// one.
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
  [[nodiscard]] const TensorLine& line() const { return line_; }
  /// The current record's line as the file has it. The view is valid until the next `advance`.
  [[nodiscard]] std::string_view text() const {
    return std::string_view(buffer_).substr(text_start_, text_size_);
  }
  [[nodiscard]] const Position& position() const { return position_; }
  [[nodiscard]] const TraceSummary& summary() const { return summary_; }

  void advance();
  /// The adapters of release 0.2 counted steps from 0. If this trace is from one of them and
  /// `other` is newer, this adds 1 to every step. Call it before the first `advance`.
  void count_steps_like(const TraceReader& other);
  /// Advances to the first record of `step` or a later one.
  void skip_to(std::int64_t step);
  /// Throws an input error that names the current line.
  [[noreturn]] void fail_damaged(std::string_view reason) const;

 private:
  /// The next line that is not blank. The view is valid until the next call.
  std::optional<std::string_view> next_line();
  bool read_more();
  void read_header();
  void take_record();
  /// Stores a parsed line in `line_` or in the summary. Returns whether the line is a record.
  bool take(TraceLine line);

  std::unique_ptr<std::istream> input_;
  std::string name_;
  std::string buffer_;
  std::size_t consumed_ = 0;
  std::uint64_t line_number_ = 0;
  bool line_is_cut_ = false;

  std::size_t text_start_ = 0;
  std::size_t text_size_ = 0;
  TensorLine line_;
  Position position_;
  TraceSummary summary_;
  bool has_begun_ = false;
  bool at_end_ = false;
  bool adds_one_to_steps_ = false;
};

}  // namespace distinit::cli
