#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "audit/record.hpp"
#include "audit/record_queue.hpp"

namespace distinit::detail {

/// A leaf's record as it travels to rank 0. Several can be joined.
[[nodiscard]] std::string packed_record(const Record& record);

/// Writes a trace file on rank 0.
///
/// The records of leaves arrive from the ranks in any order, so they are queued and sorted by step,
/// call and leaf. That makes the file's order independent of which rank computed which leaf. A
/// replicated record is added at once, after the queued records up to its step.
class TraceWriter {
 public:
  /// Makes the folder if need be. An earlier trace is renamed, even if its job still runs.
  explicit TraceWriter(const std::filesystem::path& folder);
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter();

  /// Adds a line that is not a record: the header, or a divergence.
  void add_line(std::string_view line);

  /// Keeps leaves' records until `add_leaf_records_up_to`. Those of one step and leaf are ordered
  /// by `source`, and then as they came.
  void queue_leaf_records(std::string_view packed, std::int64_t source = 0);
  void add_leaf_records_up_to(std::int64_t step);

  void add_replicated(const Record& record);

  /// Hands what was added to the operating system, where it outlives a killed process.
  void flush();

  /// Adds the remaining records and, if `is_whole`, the line that marks the trace as complete, and
  /// closes the file.
  void finish(bool is_whole);

 private:
  void open_new_file();
  /// Throws if the file has been removed, and warns if it has been renamed.
  void check_place() const;
  void add_leaf_records_between(std::int64_t first_step, std::int64_t last_step);
  void move_to(std::int64_t step);
  void add_record(std::int64_t call, std::string_view members);
  [[noreturn]] void fail_to_write(int error) const;

  std::filesystem::path path_;
  int file_ = -1;
  std::string unwritten_;
  /// By step, leaf, source and arrival.
  RecordQueue waiting_;
  /// The records that are about to be written, in the trace's order.
  RecordQueue due_;
  /// Records of the next pass, which are set aside while the end of the last pass is written.
  RecordQueue held_back_;
  std::int64_t arrivals_ = 0;
  std::optional<std::int64_t> step_;
  std::int64_t next_call_ = 0;
  std::uint64_t records_ = 0;
};

}  // namespace distinit::detail
