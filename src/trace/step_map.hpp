#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "trace/severity.hpp"

namespace distinit::cli {

/// The grid that the HTML report draws, with steps as columns and tensors as rows.
///
/// Each cell holds the worst severity of its records. The size is bounded for a trace of any
/// length: when the columns run out, each two are merged into one, and the tensors beyond the limit
/// of rows share one more row.
class StepMap {
 public:
  static constexpr std::size_t max_columns = 128;
  static constexpr std::size_t max_named_rows = 512;

  struct Column {
    std::int64_t first_step = 0;
    std::int64_t last_step = 0;
  };

  struct Row {
    std::string name;
    std::array<Severity, max_columns> cells{};
    /// Sorts the rows in the order of the calls in the step of the first difference, which puts
    /// causes above their effects.
    std::uint64_t order = 0;

    [[nodiscard]] bool differs() const;
  };

  void begin_step(std::int64_t step);

  /// Adds a record to the step that was begun last.
  void add(const std::string& name, Severity severity);

  [[nodiscard]] const std::vector<Column>& columns() const { return columns_; }
  /// In order of appearance. The first tensor that differs always has a row.
  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  /// All tensors without a row of their own.
  [[nodiscard]] const Row& overflow() const { return overflow_; }
  /// Where the first difference is, if there is one.
  [[nodiscard]] std::size_t first_row() const { return first_row_; }
  [[nodiscard]] std::size_t first_column() const { return first_column_; }

 private:
  void halve_columns();

  std::vector<Column> columns_;
  std::vector<Row> rows_;
  Row overflow_{.name = "other tensors"};
  std::unordered_map<std::string, std::size_t> row_of_;
  std::uint64_t steps_ = 0;
  std::uint64_t steps_per_column_ = 1;
  std::uint64_t next_order_ = 0;
  bool has_difference_ = false;
  bool is_past_first_difference_ = false;
  std::size_t first_row_ = 0;
  std::size_t first_column_ = 0;
};

}  // namespace distinit::cli
