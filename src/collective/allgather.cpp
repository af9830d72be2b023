// The allgather for host memory. A rank's contribution is called its block. Small blocks travel in
// the exchange that opens the collective, and large ones through `BlockExchange`.

#include "collective/allgather.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "collective/arguments.hpp"
#include "collective/device_dispatch.hpp"
#include "collective/host_runs.hpp"
#include "support/copies.hpp"

namespace distinit::detail {
namespace {

/// The payload that opens an allgather: the shortest, longest and total bytes of the blocks so far.
/// The blocks themselves follow the header as long as all of them fit. So a small allgather is
/// complete once its call has been checked.
struct GatherHeader {
  std::uint64_t shortest;
  std::uint64_t longest;
  std::uint64_t total;
  std::uint64_t lacks_host_memory;

  /// How many bytes of blocks follow this header.
  [[nodiscard]] std::size_t carried_bytes() const {
    return total <= Channel::max_payload - sizeof(GatherHeader) ? total : 0;
  }

  static GatherHeader at(const std::byte* payload) {
    GatherHeader header{};
    std::memcpy(&header, payload, sizeof header);
    return header;
  }

  static std::size_t payload_size(const std::byte* payload) {
    return sizeof(GatherHeader) + at(payload).carried_bytes();
  }

  static void combine(const std::byte* lower, const std::byte* upper, std::byte* result,
                      std::size_t /*bytes*/) {
    const GatherHeader first = at(lower);
    const GatherHeader second = at(upper);
    const GatherHeader both{std::min(first.shortest, second.shortest),
                            std::max(first.longest, second.longest), first.total + second.total,
                            first.lacks_host_memory | second.lacks_host_memory};
    if (both.carried_bytes() > 0) {
      // The upper blocks move first, since `result` may be the same buffer as `upper`.
      std::memmove(result + sizeof both + first.total, upper + sizeof both, second.total);
      if (result != lower) std::memcpy(result + sizeof both, lower + sizeof both, first.total);
    }
    std::memcpy(result, &both, sizeof both);
  }
};

/// Gives every rank the blocks of all ranks, in two phases. First each rank sends its block over
/// MPI to one proxy in every other `HostRun`. Then the members of a run pass all blocks that they
/// hold to each other, in pieces, through their outboxes in shared memory.
class BlockExchange {
 public:
  /// Rank r's block is `all` from `offsets[r]` to `offsets[r + 1]`.
  BlockExchange(Channel& channel, std::span<const HostRun> runs,
                std::span<const std::byte> own_block, std::byte* all,
                std::span<const std::size_t> offsets)
      : channel_(channel),
        runs_(runs),
        run_(run_of(channel.rank(), runs)),
        own_block_(own_block),
        all_blocks_(all),
        offsets_(offsets) {}

  Task exchange_all() {
    const int self = channel_.rank();
    for (int rank = 0; rank < channel_.size(); ++rank) {
      if (rank != self && run_.proxy_of(rank) == self)
        channel_.receive(rank, /*tag=*/0, block(rank));
    }
    for (const HostRun& other : runs_) {
      if (!other.contains(self)) channel_.send(other.proxy_of(self), /*tag=*/0, own_block_);
    }
    if (run_.size() == 1) store(own_block_, block(self).data());
    co_await channel_.transfers_done();
    if (run_.size() == 2 && channel_.size() == 2) {
      co_await trade_within_pair();
    } else if (run_.size() > 1) {
      co_await share_within_run();
    }
  }

 private:
  /// On one host, a piece is small enough to stay in the cache between its writer and its readers.
  /// On several hosts, the network costs more than the cache saves, and larger pieces leave more
  /// time to serve the network.
  [[nodiscard]] std::size_t piece_bytes() const {
    return std::size_t{runs_.size() == 1 ? 64U : 1024U} << 10U;
  }

  /// How far a member has come through the blocks that it holds.
  struct Cursor {
    int rank = 0;
    std::size_t done = 0;
  };

  [[nodiscard]] std::span<std::byte> block(int rank) const {
    return {all_blocks_ + offsets_[rank], all_blocks_ + offsets_[rank + 1]};
  }

  void store(std::span<const std::byte> bytes, std::byte* to) const {
    if (offsets_.back() > largest_cached_bytes) return copy_non_temporal(bytes, to);
    copy_between_cores(bytes, to);
  }

  /// Calls `copy` with the rank, the offset and the length of each part of `member`'s next piece,
  /// and with that part's place in the outbox.
  void next_piece(int member, Cursor& cursor, const auto& copy) const {
    for (std::size_t filled = 0; cursor.rank < channel_.size(); ++cursor.rank, cursor.done = 0) {
      if (run_.proxy_of(cursor.rank) != member) continue;
      const std::size_t rest = block(cursor.rank).size() - cursor.done;
      const std::size_t length = std::min(rest, piece_bytes() - filled);
      copy(cursor.rank, cursor.done, length, channel_.host_memory()->outbox(member) + filled);
      filled += length;
      cursor.done += length;
      if (length < rest) return;
    }
  }

  /// A faster `share_within_run` for a group of two. Each rank writes its next piece where it has
  /// just read the other rank's last one. A cache line then moves between the cores once for each
  /// piece, and not twice.
  Task trade_within_pair() {
    HostMemory& memory = *channel_.host_memory();
    const int self = channel_.rank();
    const std::span<std::byte> theirs = block(1 - self);
    const auto piece = [this](auto bytes, std::size_t round) {
      bytes = bytes.subspan(std::min(round * piece_bytes(), bytes.size()));
      return bytes.first(std::min(piece_bytes(), bytes.size()));
    };

    memory.turn_outboxes(/*skew=*/0);
    std::array<std::byte*, 2> slots{memory.outbox(self)};
    copy_between_cores(piece(own_block_, 0), slots[0]);
    for (std::size_t round = 0; round * piece_bytes() < std::max(own_block_.size(), theirs.size());
         ++round) {
      if (round > 0) memory.turn_outboxes(/*skew=*/0);
      memory.publish_outbox();
      store(piece(own_block_, round), piece(block(self), round).data());
      co_await until([&] { return memory.have_published(run_.first, run_.last); });
      if (round == 0) slots[1] = memory.outbox(1 - self);
      trade_between_cores(slots[(round + 1) % 2], piece(theirs, round),
                          piece(own_block_, round + 1));
    }
  }

  Task share_within_run() {
    const int self = channel_.rank();
    HostMemory& memory = *channel_.host_memory();
    std::vector<Cursor> cursors(run_.size());
    const auto has_more = [&](const Cursor& cursor) { return cursor.rank < channel_.size(); };
    const auto put = [&](int rank, std::size_t offset, std::size_t length, std::byte* place) {
      const auto bytes = (rank == self ? own_block_ : block(rank)).subspan(offset, length);
      copy_between_cores(bytes, place);
      if (rank == self) store(bytes, block(self).data() + offset);
    };
    const auto take = [&](int rank, std::size_t offset, std::size_t length, std::byte* place) {
      store({place, length}, block(rank).data() + offset);
    };

    while (std::ranges::any_of(cursors, has_more)) {
      memory.turn_outboxes(/*skew=*/0);
      next_piece(self, cursors[self - run_.first], put);
      memory.publish_outbox();
      co_await until([&] { return memory.have_published(run_.first, run_.last); });
      for (int member = run_.first; member < run_.last; ++member) {
        if (member != self) next_piece(member, cursors[member - run_.first], take);
      }
    }
  }

  Channel& channel_;
  std::span<const HostRun> runs_;
  HostRun run_;
  std::span<const std::byte> own_block_;
  std::byte* all_blocks_;
  std::span<const std::size_t> offsets_;
};

std::vector<std::size_t> equal_offsets(int ranks, std::size_t bytes) {
  std::vector<std::size_t> offsets(ranks + 1);
  for (int rank = 0; rank <= ranks; ++rank) offsets[rank] = rank * bytes;
  return offsets;
}

/// If the blocks differ in size, the ranks first gather the sizes.
Task gather_large(Channel& channel, GatherHeader header, std::span<const std::byte> own_block,
                  std::byte* all) {
  const int ranks = channel.size();
  const std::vector<HostRun> runs =
      host_runs(channel.host_map().host_of, header.lacks_host_memory == 0);
  const bool are_equal = header.shortest == header.longest;
  std::vector<std::size_t> offsets =
      equal_offsets(ranks, are_equal ? own_block.size() : sizeof(std::size_t));
  if (!are_equal) {
    const std::span lengths(channel.scratch().room_for<std::size_t>(ranks + 1), ranks + 1);
    lengths.back() = own_block.size();
    BlockExchange exchange(channel, runs, std::as_bytes(lengths.last(1)),
                           std::as_writable_bytes(lengths).data(), offsets);
    co_await exchange.exchange_all();
    std::partial_sum(lengths.begin(), lengths.end() - 1, offsets.begin() + 1);
  }
  BlockExchange exchange(channel, runs, own_block, all, offsets);
  co_await exchange.exchange_all();
}

}  // namespace

Task allgather_task(Channel& channel, const Call& call, Values values, Result result) {
  const std::span<const std::byte> own_block = values.bytes();
  GatherHeader header{own_block.size(), own_block.size(), own_block.size(),
                      channel.lacks_host_memory() ? 1U : 0U};
  const Payload payload{std::as_bytes(std::span(&header, 1)), GatherHeader::combine,
                        own_block.first(header.carried_bytes()), GatherHeader::payload_size};
  co_await channel.open(call, payload);

  header = GatherHeader::at(channel.payload());
  auto* const all = static_cast<std::byte*>(result.resize(result.owner, header.total));
  if (header.carried_bytes() == header.total) {
    std::copy_n(channel.payload() + sizeof header, header.total, all);
  } else {
    co_await gather_large(channel, header, own_block, all);
  }
}

Work allgather_as(const Group& group, const Call& call, Values values, Result result, Mode mode) {
  return start_on_values(group, call, mode, values, result, &allgather_task);
}

Work allgather(const Group& group, Values values, Result result, Label label, Mode mode) {
  return allgather_as(group,
                      {.kind = "allgather",
                       .label = label,
                       .dtype = values.dtype,
                       .elements = std::nullopt,
                       .arguments = describe_rows(values),
                       .failure = overlap_problem("allgather", values, result)},
                      values, result, mode);
}

}  // namespace distinit::detail
