#include "collective/alltoall.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "collective/arguments.hpp"
#include "collective/device_dispatch.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Says what is wrong with `counts`, or returns an empty string.
std::string counts_problem(std::span<const std::size_t> counts, std::size_t rows, int ranks) {
  if (counts.empty()) {
    if (rows % ranks == 0) return "";
    return fmt::format("alltoall: a length of {} does not divide among {}; pass counts", rows,
                       counted(ranks, "rank"));
  }
  if (std::ssize(counts) != ranks) {
    return fmt::format("alltoall: {} for {}; pass one for each rank",
                       counted(counts.size(), "count"), counted(ranks, "rank"));
  }
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    if (count > rows - total)
      return fmt::format("alltoall: the counts add up to more than the length, which is {}", rows);
    total += count;
  }
  if (total == rows) return "";
  return fmt::format("alltoall: the counts add up to {}, but the length is {}", total, rows);
}

/// Sends each rank its part of `from`, and receives each one's part of `to`. The sizes are in
/// bytes.
Task exchange_parts(Channel& channel, const std::byte* from, const std::size_t* from_sizes,
                    std::byte* to, const std::size_t* to_sizes) {
  for (int peer = 0; peer < channel.size(); to += to_sizes[peer++])
    channel.receive(peer, /*tag=*/0, {to, to_sizes[peer]});
  // Each rank starts with its own part, so that not all send to rank 0 at once.
  const std::byte* next = from + std::reduce(from_sizes, from_sizes + channel.rank());
  for (int step = 0; step < channel.size(); ++step) {
    const int peer = (channel.rank() + step) % channel.size();
    if (peer == 0) next = from;
    channel.send(peer, /*tag=*/0, {next, from_sizes[peer]});
    next += from_sizes[peer];
  }
  co_await channel.transfers_done();
}

Task alltoall_task(Channel& channel, const Call& call, const std::byte* values,
                   std::vector<std::size_t> sizes, Result result) {
  co_await channel.open(call);
  std::span<const std::size_t> received;
  co_await exchange_sizes(channel, sizes, received);
  void* const all = result.resize(result.owner, std::reduce(received.begin(), received.end()));
  co_await exchange_parts(channel, values, sizes.data(), static_cast<std::byte*>(all),
                          received.data());
}

}  // namespace

std::vector<std::size_t> part_sizes(const Values& values, std::span<const std::size_t> counts,
                                    int ranks) {
  std::vector<std::size_t> sizes(counts.begin(), counts.end());
  if (counts.empty()) sizes.assign(ranks, values.count / values.row / ranks);
  for (std::size_t& size : sizes) size *= values.row * size_of(values.dtype);
  return sizes;
}

Task exchange_sizes(Channel& channel, std::span<const std::size_t> sizes,
                    std::span<const std::size_t>& received) {
  const std::size_t ranks = channel.size();
  std::size_t* const sent = channel.scratch().room_for<std::size_t>(2 * ranks);
  std::size_t* const theirs = std::ranges::copy(sizes, sent).out;
  const std::vector<std::size_t> one_each(ranks, sizeof(std::size_t));
  co_await exchange_parts(channel, reinterpret_cast<std::byte*>(sent), one_each.data(),
                          reinterpret_cast<std::byte*>(theirs), one_each.data());
  received = {theirs, ranks};
}

Work alltoall(const Group& group, Values values, std::span<const std::size_t> counts, Result result,
              Label label, Mode mode) {
  const int ranks = channel_of(group).size();
  const std::size_t rows = values.count / values.row;
  const std::string arguments = describe_rows(values);
  std::string failure = counts_problem(counts, rows, ranks);
  if (failure.empty()) failure = overlap_problem("alltoall", values, result);
  const Call call{.kind = "alltoall",
                  .label = label,
                  .dtype = values.dtype,
                  .elements = std::nullopt,
                  .arguments = arguments,
                  .failure = failure};
  return start_on_values(group, call, mode, values, result,
                         [sizes = part_sizes(values, counts, ranks)](
                             Channel& channel, const Call& kept, Values own, Result all) {
                           return alltoall_task(channel, kept, own.bytes().data(), sizes, all);
                         });
}

}  // namespace distinit::detail
