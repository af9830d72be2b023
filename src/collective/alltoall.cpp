#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "collective/arguments.hpp"
#include "collective/channel.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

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
    channel.receive(peer, 0, {to, to_sizes[peer]});
  // Each rank starts with its own part, so that not all send to rank 0 at once.
  const std::byte* next = from + std::reduce(from_sizes, from_sizes + channel.rank());
  for (int step = 0; step < channel.size(); ++step) {
    const int peer = (channel.rank() + step) % channel.size();
    if (peer == 0) next = from;
    channel.send(peer, 0, {next, from_sizes[peer]});
    next += from_sizes[peer];
  }
  co_await channel.transfers_done();
}

Task alltoall_task(Channel& channel, const Call& call, const std::byte* values,
                   std::vector<std::size_t> sizes, Result result) {
  co_await channel.open(call);
  const std::size_t ranks = channel.size();
  std::size_t* const sent = channel.scratch().room_for<std::size_t>(2 * ranks);
  std::size_t* const received = std::ranges::copy(sizes, sent).out;
  std::ranges::fill(sizes, sizeof(std::size_t));
  co_await exchange_parts(channel, reinterpret_cast<std::byte*>(sent), sizes.data(),
                          reinterpret_cast<std::byte*>(received), sizes.data());

  void* const all = result.resize(result.owner, std::reduce(received, received + ranks));
  co_await exchange_parts(channel, values, sent, static_cast<std::byte*>(all), received);
}

}  // namespace

Work alltoall(const Group& group, Values values, std::span<const std::size_t> counts, Result result,
              Label label, Mode mode) {
  const int ranks = channel_of(group).size();
  const std::size_t rows = values.count / values.row;
  const JoiningCall call("alltoall", label, values, result, counts_problem(counts, rows, ranks));

  std::vector<std::size_t> sizes(counts.begin(), counts.end());
  if (counts.empty()) sizes.assign(ranks, rows / ranks);
  for (std::size_t& size : sizes) size *= values.row * size_of(values.dtype);

  return Channel::start(group, call.get(), mode, [&](Channel& channel, const Call& kept) {
    return alltoall_task(channel, kept, values.bytes().data(), std::move(sizes), result);
  });
}

}  // namespace distinit::detail
