#include "device/plan.hpp"

#include <algorithm>
#include <functional>

#include "collective/host_runs.hpp"
#include "reduce/schedule.hpp"

namespace distinit::detail::device {
namespace {

/// A piece is divided in units of this many elements, so that each part is aligned for vectors.
constexpr std::size_t unit_elements = 16;
constexpr std::size_t scratch_alignment = 256;
/// The result of a merge can be sent this many rounds after its inputs were received.
constexpr std::size_t merge_rounds = 2;

std::size_t rounded_up(std::size_t number, std::size_t step) {
  return (number + step - 1) / step * step;
}

/// A single leaf has nothing to round, so it travels in its own type.
Partial partial_for(LeafSpan leaves) {
  return {.address = 0, .leaves = leaves, .is_narrow = leaves.size() == 1};
}

/// The number of elements in a piece, which is the same on all ranks.
std::size_t piece_elements(const SumTopology& topology, DType dtype) {
  const std::size_t bytes_per_element =
      partial_for(owned_leaves(topology.leaves, topology.size(), /*rank=*/0)).element_bytes(dtype);
  const std::size_t partials = most_partials_of_a_rank(topology.leaves, topology.size());
  return rounded_up(std::max<std::size_t>(topology.piece_bytes / bytes_per_element / partials, 1),
                    unit_elements);
}

/// Appends one segment's moves and merges to the rounds of a plan.
class PlanWriter {
 public:
  PlanWriter(Plan& plan, Scratch& scratch, const SumTopology& topology, const Segment& segment)
      : plan_(plan), scratch_(scratch), topology_(topology), segment_(segment) {}

  Round& at(std::size_t round) {
    if (round >= plan_.size()) plan_.resize(round + 1);
    return plan_[round];
  }

  void send(std::size_t round, const Partial& partial, std::size_t elements, int peer) {
    add(round, {Move::Kind::send, partial.address, /*to=*/0, bytes_of(partial, elements), peer});
  }

  void receive(std::size_t round, const Partial& place, std::size_t elements, int peer) {
    add(round, {Move::Kind::receive, /*from=*/0, place.address, bytes_of(place, elements), peer});
  }

  void copy(std::size_t round, const Partial& partial, const Partial& place, std::size_t elements) {
    add(round, {Move::Kind::copy, partial.address, place.address, bytes_of(place, elements)});
  }

  [[nodiscard]] Partial room_for(std::size_t round, LeafSpan leaves, std::size_t elements) {
    Partial place = partial_for(leaves);
    place.address = scratch_.for_input(round, bytes_of(place, elements));
    return place;
  }

  /// Merges `inputs` into the largest subtrees that they make up, and returns those. If `total` is
  /// set, the inputs make up the whole tree, and the result goes there.
  std::vector<Partial> merge(std::size_t round, std::span<const Partial> inputs,
                             std::size_t elements, const Partial* total) {
    std::vector<Partial> results;
    if (inputs.empty()) return results;
    for (const LeafSpan subtree :
         subtrees_of({inputs.front().leaves.first, inputs.back().leaves.last}, topology_.leaves)) {
      Partial result = total != nullptr ? *total : partial_for(subtree);
      if (total == nullptr) result.address = scratch_.for_result(round, bytes_of(result, elements));
      const auto end = std::ranges::partition_point(
          inputs, [&](const Partial& input) { return input.leaves.last <= subtree.last; });
      if (end - inputs.begin() > ReduceTable::max_inputs) refuse_merge(end - inputs.begin());
      at(round).merges.push_back(
          {segment_.dtype, segment_.op, {inputs.begin(), end}, result, elements});
      results.push_back(result);
      inputs = {end, inputs.end()};
    }
    return results;
  }

 private:
  [[nodiscard]] std::size_t bytes_of(const Partial& partial, std::size_t elements) const {
    return elements * partial.element_bytes(segment_.dtype);
  }

  void add(std::size_t round, const Move& move) {
    if (move.bytes > 0) at(round).moves.push_back(move);
  }

  [[noreturn]] void refuse_merge(std::ptrdiff_t inputs) const {
    fail_input(
        "a sum of {} leaves on {} GPUs would merge {} partial sums at once, and the limit is {}; "
        "give each host a power of two of leaves",
        topology_.leaves, topology_.size(), inputs, ReduceTable::max_inputs);
  }

  Plan& plan_;
  Scratch& scratch_;
  const SumTopology& topology_;
  const Segment& segment_;
};

/// Plans the allreduce of one piece of a segment. The partial sums go forwards through the stages
/// of `reduce/schedule.hpp`, and then the totals go backwards through them.
class PieceWriter {
 public:
  PieceWriter(PlanWriter& writer, int rank, const Segment& segment, std::size_t first,
              std::size_t length)
      : writer_(writer),
        rank_(rank),
        dtype_(segment.dtype),
        length_(length),
        total_(Partial{segment.total}.from(first, dtype_)) {
    for (const Partial& partial : segment.partials) held_.push_back(partial.from(first, dtype_));
  }

  void write(std::span<const Stage> stages, std::size_t round) {
    for (const Stage& stage : stages) {
      const Partial total = total_.from(begin(stage.owned), dtype_);
      held_ = writer_.merge(round, move_partials(stage, round), size(stage.owned),
                            &stage == &stages.back() ? &total : nullptr);
      round += merge_rounds;
    }
    for (std::size_t left = stages.size(); left > 0; --left) move_totals(stages[left - 1], round++);
  }

 private:
  [[nodiscard]] std::size_t units() const { return (length_ + unit_elements - 1) / unit_elements; }
  [[nodiscard]] std::size_t begin(Part part) const {
    return std::min(length_, part.begin(units()) * unit_elements);
  }
  [[nodiscard]] std::size_t size(Part part) const {
    return std::min(length_, part.end(units()) * unit_elements) - begin(part);
  }

  /// Plans the stage's sends and receives, and returns where its inputs will lie.
  std::vector<Partial> move_partials(const Stage& stage, std::size_t round) {
    const auto own = [&](const Transfer& transfer, int i) {
      return held_.at(i).from(begin(transfer.part) - begin(stage.held), dtype_);
    };
    for (const Transfer& send : stage.sends) {
      for (int i = 0; i < send.input_count && send.peer != rank_; ++i)
        writer_.send(round, own(send, i), size(send.part), send.peer);
    }

    std::vector<Partial> inputs;
    for (const Transfer& receive : stage.receives) {
      const bool is_in_place = receive.peer == rank_ && receive.part == stage.owned;
      for (int i = 0; i < receive.input_count; ++i) {
        const std::size_t index = receive.first_input + i;
        if (index == inputs.size()) {
          inputs.push_back(is_in_place
                               ? own(receive, i)
                               : writer_.room_for(round, stage.inputs[index], size(stage.owned)));
        }
        const Partial place = inputs[index].from(begin(receive.part) - begin(stage.owned), dtype_);
        if (receive.peer != rank_) {
          writer_.receive(round, place, size(receive.part), receive.peer);
        } else if (!is_in_place) {
          writer_.copy(round, own(receive, i), place, size(receive.part));
        }
      }
    }
    return inputs;
  }

  void move_totals(const Stage& stage, std::size_t round) {
    for (const Transfer& back : stage.receives) {
      if (back.peer != rank_)
        writer_.send(round, total_.from(begin(back.part), dtype_), size(back.part), back.peer);
    }
    for (const Transfer& back : stage.sends) {
      if (back.peer != rank_)
        writer_.receive(round, total_.from(begin(back.part), dtype_), size(back.part), back.peer);
    }
  }

  PlanWriter& writer_;
  int rank_;
  DType dtype_;
  std::size_t length_;
  Partial total_;
  /// The partial sums that this rank holds before the next stage, from the start of its part.
  std::vector<Partial> held_;
};

/// Plans a reduce-scatter, one chunk of one rank's shard at a time. On each host, one proxy rank
/// first merges its host's partial sums for the chunk, so that they cross the network only once.
class ScatterWriter {
 public:
  ScatterWriter(PlanWriter& writer, const SumTopology& topology, const Segment& segment)
      : writer_(writer),
        topology_(topology),
        segment_(segment),
        runs_(host_runs(topology.host_of, /*shares_memory=*/true)),
        run_(run_of(topology.rank, runs_)) {}

  /// `done` elements of the owner's shard come before this chunk, which starts at element `first`.
  void write(std::size_t round, int owner, std::size_t first, std::size_t done,
             std::size_t length) {
    std::vector<Partial> partials = segment_.partials;
    for (Partial& partial : partials) partial = partial.from(first, segment_.dtype);
    const auto send_to = [&](int peer) {
      for (const Partial& partial : partials) writer_.send(round, partial, length, peer);
    };
    if (run_.proxy_of(owner) != topology_.rank) return send_to(run_.proxy_of(owner));

    const Partial total = Partial{segment_.total}.from(done, segment_.dtype);
    std::vector<Partial> inputs;
    const auto take_from = [&](int peer, HostRun ranks) {
      if (peer == topology_.rank)
        return void(inputs.insert(inputs.end(), partials.begin(), partials.end()));
      const LeafSpan theirs =
          owned_leaves(topology_.leaves, topology_.size(), ranks.first, ranks.last);
      for (const LeafSpan subtree : subtrees_of(theirs, topology_.leaves))
        writer_.receive(round, inputs.emplace_back(writer_.room_for(round, subtree, length)),
                        length, peer);
    };
    if (runs_.size() == 1 || run_.size() > 1) {
      for (int member = run_.first; member < run_.last; ++member)
        take_from(member, {member, member + 1});
      partials = writer_.merge(round, std::exchange(inputs, {}), length,
                               runs_.size() == 1 ? &total : nullptr);
    }
    if (runs_.size() == 1) return;

    round += merge_rounds;
    if (owner != topology_.rank) return send_to(owner);
    for (const HostRun& run : runs_) take_from(run.proxy_of(owner), run);
    writer_.merge(round, inputs, length, &total);
  }

 private:
  PlanWriter& writer_;
  const SumTopology& topology_;
  const Segment& segment_;
  std::vector<HostRun> runs_;
  HostRun run_;
};

}  // namespace

Address Scratch::Region::take(std::size_t round, std::size_t wanted) {
  if (round >= used.size()) used.resize(round + 1);
  const std::size_t offset = used[round];
  used[round] += rounded_up(wanted, scratch_alignment);
  bytes = std::max(bytes, used[round]);
  return start + offset;
}

std::size_t Scratch::bytes() const {
  std::size_t total = 0;
  for (const Region& region : regions_) total += region.bytes;
  return total;
}

void Scratch::place_at(Address start) {
  for (Region& region : regions_) {
    region.start = std::exchange(start, start + region.bytes);
    region.used.clear();
  }
}

Address Scratch::for_input(std::size_t round, std::size_t bytes) {
  return regions_[round % 2].take(round, bytes);
}

Address Scratch::for_result(std::size_t round, std::size_t bytes) {
  return regions_[2 + round % 3].take(round, bytes);
}

Plan plan_allreduce(const SumTopology& topology, std::span<const Segment> segments,
                    Scratch& scratch) {
  const std::vector<Stage> stages =
      make_schedule(topology.leaves, topology.size(), topology.rank, topology.host_of);
  Plan plan;
  std::size_t round = 0;
  for (std::size_t index = 0; index < segments.size(); ++index) {
    const Segment& segment = segments[index];
    PlanWriter writer(plan, scratch, topology, segment);
    const std::size_t most_elements = piece_elements(topology, segment.dtype);
    for (std::size_t first = 0; first < segment.elements; first += most_elements, ++round) {
      writer.at(round).segments = index + 1;
      PieceWriter(writer, topology.rank, segment, first,
                  std::min(most_elements, segment.elements - first))
          .write(stages, round);
    }
  }
  return plan;
}

Plan plan_reduce_scatter(const SumTopology& topology, const Segment& segment,
                         std::span<const std::size_t> bounds, Scratch& scratch) {
  Plan plan;
  PlanWriter writer(plan, scratch, topology, segment);
  ScatterWriter chunks(writer, topology, segment);
  const std::size_t most_elements =
      rounded_up(piece_elements(topology, segment.dtype) / topology.size() + 1, unit_elements);
  std::size_t longest_shard = 0;
  for (int owner = 0; owner < topology.size(); ++owner)
    longest_shard = std::max(longest_shard, bounds[owner + 1] - bounds[owner]);
  for (std::size_t round = 0, done = 0; done < longest_shard; ++round, done += most_elements) {
    for (int owner = 0; owner < topology.size(); ++owner) {
      const std::size_t first = bounds[owner] + done;
      if (first < bounds[owner + 1])
        chunks.write(round, owner, first, done, std::min(most_elements, bounds[owner + 1] - first));
    }
  }
  return plan;
}

Plan plan_allgather(int rank, Address own, std::span<const std::size_t> sizes, Address all) {
  Plan plan(1);
  std::vector<Move>& moves = plan[0].moves;
  if (std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end()) {
    const Move::Kind kind = sizes.size() > 1 ? Move::Kind::allgather : Move::Kind::copy;
    if (sizes[0] > 0) moves.push_back({kind, own, all, sizes[0]});
    return plan;
  }
  for (int root = 0; root < std::ssize(sizes); all += sizes[root++]) {
    if (sizes[root] > 0)
      moves.push_back({Move::Kind::broadcast, root == rank ? own : all, all, sizes[root], root});
  }
  return plan;
}

Plan plan_alltoall(int rank, Address from, std::span<const std::size_t> from_sizes, Address to,
                   std::span<const std::size_t> to_sizes) {
  Plan plan(1);
  std::vector<Move>& moves = plan[0].moves;
  for (int peer = 0; peer < std::ssize(from_sizes); ++peer) {
    if (peer == rank) {
      moves.push_back({Move::Kind::copy, from, to, to_sizes[peer]});
    } else {
      moves.push_back({Move::Kind::send, from, /*to=*/0, from_sizes[peer], peer});
      moves.push_back({Move::Kind::receive, /*from=*/0, to, to_sizes[peer], peer});
    }
    from += from_sizes[peer];
    to += to_sizes[peer];
  }
  std::erase_if(moves, [](const Move& move) { return move.bytes == 0; });
  return plan;
}

}  // namespace distinit::detail::device
