#include "reduce/scatter.hpp"

#include <algorithm>
#include <vector>

#include "collective/host_runs.hpp"
#include "reduce/tree.hpp"
#include "support/cache_line.hpp"
#include "support/copies.hpp"

namespace distinit::detail {
namespace {

/// The partial sums of consecutive sources, and the additions that merge them. A source is one
/// rank, or a `HostRun` whose ranks have already merged their partial sums.
struct Inputs {
  Inputs(std::span<const HostRun> sources, int leaves, int ranks) {
    std::vector<LeafSpan> subtrees;
    for (const HostRun& source : sources) {
      const std::vector<LeafSpan> of_source =
          subtrees_of(owned_leaves(leaves, ranks, source.first, source.last), leaves);
      counts.push_back(of_source.size());
      subtrees.insert(subtrees.end(), of_source.begin(), of_source.end());
    }
    pointers.resize(subtrees.size());
    additions = additions_of(subtrees, leaves);
  }

  void reduce(const Reduction& reduction, const Addition& addition, std::byte* result,
              std::size_t count) const {
    reduction.reduce(std::span(pointers).subspan(addition.first_input, addition.merges.size()),
                     addition.merges, result, count);
  }

  /// How many partial sums each source has.
  std::vector<std::size_t> counts;
  std::vector<const std::byte*> pointers;
  std::vector<Addition> additions;
};

std::vector<HostRun> single_ranks(HostRun run) {
  std::vector<HostRun> ranks;
  for (int rank = run.first; rank < run.last; ++rank) ranks.push_back({rank, rank + 1});
  return ranks;
}

/// Performs a reduce-scatter in rounds, each of which sums one slice of every rank's shard.
///
/// A "run" is a set of consecutive ranks on one host. For each rank of the group, one member of the
/// run is its proxy. The proxy first adds the run's partial sums for that rank's slice, through
/// shared memory. It then sends the result to the rank, which adds the results of all runs.
class ScatterRounds {
 public:
  ScatterRounds(Channel& channel, const ScatteredSum& sum, bool shares_memory, std::byte* shard)
      : channel_(channel),
        sum_(sum),
        self_(channel.rank()),
        ranks_(channel.size()),
        most_partials_(most_partials_of_a_rank(sum.leaves, ranks_)),
        runs_(host_runs(channel.host_map().host_of,
                        shares_memory && largest_slice_bytes() >= cache_line_bytes)),
        run_(run_of(self_, runs_)),
        members_(single_ranks(run_), sum.leaves, ranks_),
        all_runs_(runs_, sum.leaves, ranks_),
        shard_(shard) {
    const std::size_t wanted_bytes = channel.host_map().host_names.size() == 1
                                         ? slice_bytes_within_host
                                         : slice_bytes_between_hosts;
    slice_bytes_ = std::max(std::min(wanted_bytes, largest_slice_bytes()), cache_line_bytes);
    slice_elements_ = slice_bytes_ / sum.reduction.wide_bytes();
    // A round needs a slice for each widened partial, for each sum that this rank makes as a proxy,
    // for each sum that it receives, and for the total. A rank is the proxy of itself, and of at
    // most `ranks_ / run_.size() + 1` others.
    const int most_served = ranks_ / run_.size() + 2;
    const std::size_t widened_slices = widens_inputs() ? ranks_ * sum.partials.size() : 0;
    const std::size_t slices =
        widened_slices + most_served * members_.additions.size() + all_runs_.pointers.size() + 1;
    scratch_ = channel.scratch().room_for<std::byte>(slices * slice_bytes_);
  }

  Task sum_all_slices() {
    // Rank 0's shard is the longest.
    for (; done_elements_ < shard_for(0).count; done_elements_ += slice_elements_) {
      next_scratch_ = scratch_;
      if (run_.size() > 1) {
        publish_slices();
        co_await until(
            [this] { return channel_.host_memory()->have_published(run_.first, run_.last); });
      }
      if (runs_.size() == 1) {
        find_members_slices(self_);
        finish_slice(members_);
      } else {
        start_transfers();
        co_await channel_.transfers_done();
        finish_slice(all_runs_);
      }
    }
  }

 private:
  /// Within a host it pays to stay in the cache, and between hosts to send large messages.
  static constexpr std::size_t slice_bytes_within_host = std::size_t{32} << 10U;
  static constexpr std::size_t slice_bytes_between_hosts = std::size_t{1} << 20U;

  /// A rank's outbox in shared memory must hold one slice of each partial for each rank.
  [[nodiscard]] std::size_t largest_slice_bytes() const {
    return HostMemory::outbox_bytes / ranks_ / most_partials_ / cache_line_bytes * cache_line_bytes;
  }

  [[nodiscard]] bool widens_inputs() const { return !sum_.are_wide && sum_.reduction.widens(); }

  [[nodiscard]] Shard shard_for(int rank) const {
    return shard_of(sum_.count, sum_.row, ranks_, rank);
  }

  /// The elements of this round's slice of `rank`'s shard, and their bytes when wide.
  [[nodiscard]] std::size_t length_for(int rank) const {
    const std::size_t shard = shard_for(rank).count;
    return std::min(slice_elements_, shard - std::min(shard, done_elements_));
  }
  [[nodiscard]] std::size_t bytes_for(int rank) const {
    return length_for(rank) * sum_.reduction.wide_bytes();
  }

  [[nodiscard]] std::byte* new_slice() {
    return std::exchange(next_scratch_, next_scratch_ + slice_bytes_);
  }

  /// The place in `writer`'s outbox for its slice of one partial for `rank`.
  [[nodiscard]] std::byte* slot(int writer, int rank, std::size_t partial) const {
    return channel_.host_memory()->outbox(writer) + (partial * ranks_ + rank) * slice_bytes_;
  }

  /// This rank's slice of a partial for `rank`, in the wide type.
  [[nodiscard]] const std::byte* own_slice(std::size_t partial, int rank) {
    const Reduction& reduction = sum_.reduction;
    const std::size_t first = std::min(shard_for(rank).first + done_elements_, sum_.count);
    if (!widens_inputs()) return sum_.partials[partial] + first * reduction.wide_bytes();
    std::byte* const wide = new_slice();
    reduction.widen(sum_.partials[partial] + first * reduction.element_bytes(), wide,
                    length_for(rank));
    return wide;
  }

  /// Copies this rank's slices to shared memory, except those for which it is the proxy itself.
  void publish_slices() {
    channel_.host_memory()->turn_outboxes(/*skew=*/0);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (std::size_t i = 0; i < sum_.partials.size() && run_.proxy_of(rank) != self_; ++i)
        copy_between_cores({own_slice(i, rank), bytes_for(rank)}, slot(self_, rank, i));
    }
    channel_.host_memory()->publish_outbox();
  }

  /// Points `members_` at the slices for `rank` that the ranks of this run have.
  void find_members_slices(int rank) {
    auto pointer = members_.pointers.begin();
    for (int member = run_.first; member < run_.last; ++member) {
      for (std::size_t i = 0; i < members_.counts[member - run_.first]; ++i)
        *pointer++ = member == self_ ? own_slice(i, rank) : slot(member, rank, i);
    }
  }

  /// Computes one of this run's partials for `rank`. Call `find_members_slices(rank)` first.
  [[nodiscard]] const std::byte* partial_of_run(const Addition& addition, int rank) {
    if (run_.size() == 1) return members_.pointers[addition.first_input];
    std::byte* const partial = new_slice();
    members_.reduce(sum_.reduction, addition, partial, length_for(rank));
    return partial;
  }

  void start_transfers() {
    auto pointer = all_runs_.pointers.begin();
    auto own_pointer = pointer;
    for (std::size_t index = 0; const HostRun& run : runs_) {
      if (run.contains(self_)) own_pointer = pointer;
      for (std::size_t left = all_runs_.counts[index++]; left > 0; --left, ++pointer) {
        if (run.contains(self_)) continue;
        std::byte* const room = new_slice();
        channel_.receive(run.proxy_of(self_), /*tag=*/0, {room, bytes_for(self_)});
        *pointer = room;
      }
    }
    // This rank comes last, so that the others' data is on its way meanwhile.
    for (int step = 1; step <= ranks_; ++step) {
      const int rank = (self_ + step) % ranks_;
      if (run_.proxy_of(rank) != self_) continue;
      find_members_slices(rank);
      for (const Addition& addition : members_.additions) {
        const std::byte* const partial = partial_of_run(addition, rank);
        if (rank == self_) *own_pointer++ = partial;
        if (rank != self_) channel_.send(rank, /*tag=*/0, {partial, bytes_for(rank)});
      }
    }
  }

  void finish_slice(const Inputs& inputs) {
    const Reduction& reduction = sum_.reduction;
    const std::size_t length = length_for(self_);
    if (length == 0) return;
    std::byte* const result = shard_ + done_elements_ * reduction.element_bytes();
    std::byte* const total = reduction.widens() ? new_slice() : result;
    // The inputs cover all leaves, which form one subtree, so there is only one addition.
    inputs.reduce(reduction, inputs.additions.front(), total, length);
    if (reduction.widens()) reduction.narrow(total, result, length);
  }

  Channel& channel_;
  const ScatteredSum& sum_;
  int self_;
  int ranks_;
  std::size_t most_partials_;
  std::vector<HostRun> runs_;
  HostRun run_;
  Inputs members_;
  Inputs all_runs_;
  std::byte* shard_;

  std::size_t slice_bytes_ = 0;
  /// The length of a whole slice, and how much of each shard is done.
  std::size_t slice_elements_ = 0;
  std::size_t done_elements_ = 0;
  std::byte* scratch_ = nullptr;
  std::byte* next_scratch_ = nullptr;
};

}  // namespace

Shard shard_of(std::size_t count, std::size_t row, int ranks, int rank) {
  const std::size_t first = share_start(count / row, ranks, rank) * row;
  return {first, share_start(count / row, ranks, rank + 1) * row - first};
}

Task reduce_scatter(Channel& channel, const Call& call, ScatteredSum sum) {
  // If any rank lacks shared memory, no rank uses it, so that all ranks divide into the same runs.
  std::byte lacks_host_memory{channel.lacks_host_memory()};
  const std::span payload(&lacks_host_memory, 1);
  co_await channel.open(call, payload, combine_or);

  const std::size_t length = shard_of(sum.count, sum.row, channel.size(), channel.rank()).count;
  void* const shard = sum.shard.resize(sum.shard.owner, length * sum.reduction.element_bytes());
  ScatterRounds rounds(channel, sum, /*shares_memory=*/lacks_host_memory == std::byte{0},
                       static_cast<std::byte*>(shard));
  co_await rounds.sum_all_slices();
}

}  // namespace distinit::detail
