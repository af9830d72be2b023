// Serializes the report that each rank sends after its micro-batches of a step, and allgathers it.

#include "step/report.hpp"

#include <algorithm>
#include <ranges>
#include <span>

#include "collective/allgather.hpp"

namespace distinit::detail {
namespace {

/// Calls `visit` with each field, in the order in which they travel.
void for_each_field(auto& report, const auto& visit) {
  visit(report.replica_hash);
  visit(report.hardware_hash);
  visit(report.has_run_micro_batch);
  visit(report.unused);
  visit(report.written);
  visit(report.assignments);
  visit(report.running_statistics);
  visit(report.results);
}

/// A list travels as its length, followed by its elements.
std::vector<std::byte> encode_report(const StepReport& report) {
  std::vector<std::byte> bytes;
  const auto append = [&](const auto* values, std::size_t count) {
    const std::span part = std::as_bytes(std::span(values, count));
    bytes.insert(bytes.end(), part.begin(), part.end());
  };
  for_each_field(report, [&]<class Field>(const Field& field) {
    if constexpr (std::ranges::range<Field>) {
      const std::size_t count = field.size();
      append(&count, 1);
      append(field.data(), count);
    } else {
      append(&field, 1);
    }
  });
  return bytes;
}

/// Takes one report off the front of `bytes`.
StepReport take_report(std::span<const std::byte>& bytes) {
  const auto take = [&](auto* values, std::size_t count) {
    const std::span part = std::as_writable_bytes(std::span(values, count));
    std::copy_n(bytes.begin(), part.size(), part.begin());
    bytes = bytes.subspan(part.size());
  };
  StepReport report;
  for_each_field(report, [&]<class Field>(Field& field) {
    if constexpr (std::ranges::range<Field>) {
      std::size_t count = 0;
      take(&count, 1);
      field.resize(count);
      take(field.data(), count);
    } else {
      take(&field, 1);
    }
  });
  return report;
}

}  // namespace

std::vector<StepReport> exchange_reports(const Group& group, const Call& call,
                                         const StepReport& own) {
  const std::vector<std::byte> encoded = encode_report(own);
  std::vector<std::byte> gathered;
  allgather_as(group, call, values_of(encoded), result_in(gathered), Mode::blocking).wait();

  std::vector<StepReport> reports;
  reports.reserve(group.size());
  for (std::span<const std::byte> rest = gathered; !rest.empty();)
    reports.push_back(take_report(rest));
  return reports;
}

}  // namespace distinit::detail
