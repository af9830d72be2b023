#include "trace/step_map.hpp"

#include <algorithm>

namespace distinit::cli {

bool StepMap::Row::differs() const { return std::ranges::max(cells) > Severity::same; }

void StepMap::begin_step(std::int64_t step) {
  if (steps_ == max_columns * steps_per_column_) halve_columns();
  if (steps_++ % steps_per_column_ == 0) columns_.push_back({.first_step = step});
  columns_.back().last_step = step;
  is_past_first_difference_ = has_difference_;
}

void StepMap::add(const std::string& name, Severity severity) {
  const bool is_first_difference = severity > Severity::same && !has_difference_;
  auto entry = row_of_.find(name);
  if (entry == row_of_.end() && (rows_.size() < max_named_rows || is_first_difference)) {
    entry = row_of_.emplace(name, rows_.size()).first;
    rows_.push_back({.name = name});
  }
  Row& row = entry == row_of_.end() ? overflow_ : rows_[entry->second];
  Severity& cell = row.cells[columns_.size() - 1];
  cell = std::max(cell, severity);
  if (row.order == 0 || !is_past_first_difference_) row.order = ++next_order_;

  if (!is_first_difference) return;
  has_difference_ = true;
  first_row_ = entry->second;
  first_column_ = columns_.size() - 1;
}

void StepMap::halve_columns() {
  constexpr std::size_t half = max_columns / 2;
  for (std::size_t i = 0; i < half; ++i) {
    columns_[i] = {columns_[2 * i].first_step, columns_[2 * i + 1].last_step};
  }
  columns_.resize(half);
  const auto halve = [](Row& row) {
    for (std::size_t i = 0; i < max_columns; ++i) {
      row.cells[i] = i < half ? std::max(row.cells[2 * i], row.cells[2 * i + 1]) : Severity::absent;
    }
  };
  std::ranges::for_each(rows_, halve);
  halve(overflow_);
  steps_per_column_ *= 2;
  first_column_ /= 2;
}

}  // namespace distinit::cli
