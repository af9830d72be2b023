// Serializes the two messages that each rank sends in a step, and allgathers them.

#include "step/report.hpp"

#include <algorithm>
#include <ranges>
#include <span>
#include <tuple>

#include "collective/allgather.hpp"

namespace distinit::detail {
namespace {

/// These return a message's fields, in the order in which they travel.
auto fields_of(StepOpening& opening) {
  return std::tie(opening.can_use_gpu, opening.layout_hash, opening.announcement);
}

auto fields_of(StepReport& report) {
  return std::tie(report.replica_hash, report.hardware_hash, report.has_run_micro_batch,
                  report.has_overlap_surprise, report.unused, report.written, report.assignments,
                  report.layer_calls, report.running_statistics, report.results);
}

void for_each_field(auto& message, const auto& visit) {
  std::apply([&](auto&... fields) { (visit(fields), ...); }, fields_of(message));
}

/// A list travels as its length, followed by its elements.
std::vector<std::byte> encode_message(auto& message) {
  std::vector<std::byte> bytes;
  const auto append = [&](const auto* values, std::size_t count) {
    const std::span part = std::as_bytes(std::span(values, count));
    bytes.insert(bytes.end(), part.begin(), part.end());
  };
  for_each_field(message, [&]<class Field>(const Field& field) {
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

/// Takes one message off the front of `bytes`.
template <class Message>
Message take_message(std::span<const std::byte>& bytes) {
  const auto take = [&](auto* values, std::size_t count) {
    const std::span part = std::as_writable_bytes(std::span(values, count));
    std::copy_n(bytes.begin(), part.size(), part.begin());
    bytes = bytes.subspan(part.size());
  };
  Message message;
  for_each_field(message, [&]<class Field>(Field& field) {
    if constexpr (std::ranges::range<Field>) {
      std::size_t count = 0;
      take(&count, 1);
      field.resize(count);
      take(field.data(), count);
    } else {
      take(&field, 1);
    }
  });
  return message;
}

template <class Message>
std::vector<Message> exchange_messages(const Group& group, const Call& call, Message own) {
  const std::vector<std::byte> encoded = encode_message(own);
  std::vector<std::byte> gathered;
  allgather_as(group, call, values_of(encoded), result_in(gathered), Mode::blocking).wait();

  std::vector<Message> messages;
  messages.reserve(group.size());
  for (std::span<const std::byte> rest = gathered; !rest.empty();)
    messages.push_back(take_message<Message>(rest));
  return messages;
}

}  // namespace

std::vector<StepOpening> exchange_openings(const Group& group, const Call& call, StepOpening own) {
  return exchange_messages(group, call, std::move(own));
}

std::vector<StepReport> exchange_reports(const Group& group, const Call& call, StepReport own) {
  return exchange_messages(group, call, std::move(own));
}

}  // namespace distinit::detail
