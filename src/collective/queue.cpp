#include "collective/queue.hpp"

#include <fmt/format.h>

#include <numeric>

#include "support/text.hpp"
#include "transport/mpi.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

int tag_of(const Members& members, int receiver, int offset) {
  const std::vector<int>& ranges = members.tag_ranges;
  return ranges[ranges.size() > 1 ? receiver : 0] * tags::range_width + offset;
}

}  // namespace

std::string Members::describe() const {
  std::vector<int> all(host_map.size());
  std::iota(all.begin(), all.end(), 0);
  return fmt::format("group {} of {}", in_quotes(name), host_map.describe(all));
}

std::string Members::about(std::string_view message) const {
  return is_world() ? std::string(message) : fmt::format("in {}: {}", describe(), message);
}

void Queue::send(int to, int tag, std::span<const std::byte> bytes) {
  transfers.send(members->host_map.job_rank(to), tag_of(*members, to, tag), bytes);
}

void Queue::receive(int from, int tag, std::span<std::byte> bytes) {
  transfers.receive(members->host_map.job_rank(from), tag_of(*members, members->rank, tag), bytes);
}

std::string Queue::place() const {
  return fmt::format("{} {}{}", peer < 0 ? "collective" : "message", sequence,
                     members->is_world() ? "" : " in " + members->describe());
}

RankState Queue::state() const {
  const Call& current = call.get();
  const int error = transfers.error();
  return {.queue = id,
          .sequence = sequence,
          .activity = current.describe(),
          .place = place(),
          .peers = peer < 0 ? members->host_map.job_ranks
                            : std::vector{members->host_map.job_rank(peer)},
          .is_leaving = is_leaving,
          .is_optional = current.is_optional,
          .failure_kind = current.failure_kind,
          .failure = std::string(current.failure),
          .mpi_error = error != MPI_SUCCESS ? mpi_error_text(error) : "",
          .is_own_peer = peer == members->rank};
}

}  // namespace distinit::detail
