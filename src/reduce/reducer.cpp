#include "reduce/reducer.hpp"

#include <algorithm>
#include <optional>

#include "reduce/copies.hpp"
#include "reduce/kernels.hpp"
#include "support/cache_line.hpp"

namespace distinit::detail {
namespace {

std::size_t most_partials_of_a_rank(int leaves, int ranks) {
  std::size_t most = 1;
  for (int rank = 0; rank < std::min(ranks, leaves); ++rank) {
    most = std::max(most, subtrees_of(owned_leaves(leaves, ranks, rank), leaves).size());
  }
  return most;
}

/// A piece of each of a rank's partials fills half an outbox, which also bounds what a stage
/// receives. Between hosts large messages count most; within one, staying in the cache.
std::size_t piece_bytes_for(std::size_t most_partials, const Channel& channel) {
  constexpr std::size_t bytes_per_local_rank = std::size_t{32} << 10U;
  std::size_t bytes = HostMemory::outbox_bytes / 2 / most_partials;
  if (channel.roster().host_names.size() == 1) {
    bytes = std::min(bytes, bytes_per_local_rank * channel.size());
  }
  return bytes / cache_line_bytes * cache_line_bytes;
}

/// The other half of an outbox must hold the padding of its slots.
bool fits_shared_memory(const Stage& first, std::size_t most_partials) {
  const std::size_t ranks = first.receives.size();
  return first.within_host && ranks > 1 &&
         ranks * most_partials * 2 * cache_line_bytes <= HostMemory::outbox_bytes / 2;
}

}  // namespace

template <class W>
class Reducer::Pipeline {
 public:
  Pipeline(Reducer& reducer, std::span<const W* const> partials, W* total, std::size_t count)
      : reducer_(reducer),
        channel_(*reducer.channel_),
        stages_(reducer.stages_),
        shared_(reducer.shared_),
        partials_(partials),
        total_(total),
        count_(count),
        longest_(std::min(reducer.piece_bytes_ / sizeof(W), count)) {}

  void run() {
    const std::size_t stages = stages_.size();
    // A total rests in shared memory for one more tick, until its slot is needed again.
    const std::size_t last_delay = shared_ != nullptr ? 2 * stages : 2 * stages - 1;
    const std::size_t ticks = (count_ + longest_ - 1) / longest_ + last_delay;
    for (std::size_t tick = 0; tick < ticks; ++tick) {
      for (std::size_t stage = shared_ != nullptr ? 1 : 0; stage < stages; ++stage) {
        if (const auto piece = piece_at(tick, stage)) send_partials(stage, *piece);
        if (const auto piece = piece_at(tick, 2 * stages - 1 - stage)) send_totals(stage, *piece);
      }
      if (shared_ != nullptr) trade_in_shared_memory(piece_at(tick, 0), piece_at(tick, last_delay));
      channel_.finish_transfers();
      // Last stage first, since a stage reads what the one before it made in the last tick.
      for (std::size_t stage = stages; stage-- > 0;) {
        if (const auto piece = piece_at(tick, stage)) add(stage, *piece);
      }
      const auto finished = piece_at(tick, 2 * stages - 2);
      if (shared_ != nullptr && finished) return_in_shared_memory(*finished);
    }
  }

 private:
  struct Piece {
    std::size_t offset;
    std::size_t length;
  };

  [[nodiscard]] std::optional<Piece> piece_at(std::size_t tick, std::size_t delay) const {
    if (tick < delay || (tick - delay) * longest_ >= count_) return std::nullopt;
    const std::size_t offset = (tick - delay) * longest_;
    return Piece{offset, std::min(longest_, count_ - offset)};
  }

  /// Where `part` starts in row `row` of a table whose rows each hold the stage's owned part.
  W* cell(Buffer& table, std::size_t rows, int row, const Stage& stage, Part part, Piece piece) {
    const std::size_t width = stage.owned.size(longest_) + 2;  // A shorter piece may round wider.
    return table.room_for<W>(rows * width) + row * width +
           (part.begin(piece.length) - stage.owned.begin(piece.length));
  }

  W* received(std::size_t stage, int input, Part part, Piece piece) {
    return cell(reducer_.received_[stage], stages_[stage].inputs.size(), input, stages_[stage],
                part, piece);
  }

  W* made(std::size_t stage, int partial, Part part, Piece piece) {
    if (stage + 1 == stages_.size()) return total_of(part, piece).data();
    return cell(reducer_.made_[stage], stages_[stage].additions.size(), partial, stages_[stage],
                part, piece);
  }

  /// One of the partials that this rank holds before `stage`.
  std::span<const W> held(std::size_t stage, int partial, Part part, Piece piece) {
    return {stage == 0 ? partials_[partial] + piece.offset + part.begin(piece.length)
                       : made(stage - 1, partial, part, piece),
            part.size(piece.length)};
  }

  [[nodiscard]] std::span<W> total_of(Part part, Piece piece) const {
    return {total_ + piece.offset + part.begin(piece.length), part.size(piece.length)};
  }

  void send_partials(std::size_t stage, Piece piece) {
    const auto lane = static_cast<int>(2 * stage);
    for (const Transfer& from : stages_[stage].receives) {
      for (int i = 0; from.peer != channel_.rank() && i < from.input_count; ++i) {
        const std::span room(received(stage, from.first_input + i, from.part, piece),
                             from.part.size(piece.length));
        channel_.receive(from.peer, lane, std::as_writable_bytes(room));
      }
    }
    for (const Transfer& to : stages_[stage].sends) {
      for (int i = 0; to.peer != channel_.rank() && i < to.input_count; ++i) {
        channel_.send(to.peer, lane, std::as_bytes(held(stage, i, to.part, piece)));
      }
    }
  }

  void send_totals(std::size_t stage, Piece piece) {
    if (stages_[stage].is_swap) return;
    const auto lane = static_cast<int>(2 * stage + 1);
    for (const Transfer& from : stages_[stage].sends) {
      if (from.peer == channel_.rank()) continue;
      channel_.receive(from.peer, lane, std::as_writable_bytes(total_of(from.part, piece)));
    }
    for (const Transfer& to : stages_[stage].receives) {
      if (to.peer != channel_.rank())
        channel_.send(to.peer, lane, std::as_bytes(total_of(to.part, piece)));
    }
  }

  /// Where `holder` puts one of its partials for `owner`, who writes a total over the first. So a
  /// cache line moves back and forth between two cores, and nobody has to invalidate a copy.
  [[nodiscard]] W* slot(int holder, int owner, int partial) const {
    constexpr std::size_t line = cache_line_bytes / sizeof(W);
    const std::vector<Transfer>& group = stages_.front().receives;
    const std::size_t width = (reducer_.piece_bytes_ / sizeof(W) / group.size() / line + 2) * line;
    const std::size_t index = partial * group.size() + (owner - group.front().peer);
    return reinterpret_cast<W*>(shared_->outbox(holder)) + index * width;
  }

  /// Takes the totals of `backwards` out of this rank's slots, and fills them with the partials of
  /// `forwards`.
  void trade_in_shared_memory(std::optional<Piece> forwards, std::optional<Piece> backwards) {
    const int self = channel_.rank();
    // Slots then meet cache lines where the caller's values do, as they usually do on all ranks.
    shared_->turn_outboxes(bytes_into_line(total_));
    for (const Transfer& to : stages_.front().sends) {
      if (to.peer == self) continue;
      const int partials = forwards ? to.input_count : 0;
      trade_between_cores(slot(self, to.peer, 0),
                          backwards ? total_of(to.part, *backwards) : std::span<W>(),
                          partials > 0 ? held(0, 0, to.part, *forwards) : std::span<const W>());
      for (int i = 1; i < partials; ++i)
        copy_between_cores(held(0, i, to.part, *forwards), slot(self, to.peer, i));
    }
    shared_->publish_outbox();

    for (const Transfer& from : stages_.front().receives) {
      if (from.peer != self) channel_.wait_until([&] { return shared_->has_published(from.peer); });
    }
  }

  /// Where shared memory carries the only stage, the addition itself serves one holder. Else this
  /// is the rank itself.
  [[nodiscard]] int holder_served_by_addition() const {
    const bool is_only_stage = shared_ != nullptr && stages_.size() == 1;
    return is_only_stage ? (channel_.rank() + 1) % channel_.size() : channel_.rank();
  }

  void return_in_shared_memory(Piece piece) {
    const int self = channel_.rank();
    for (const Transfer& to : stages_.front().receives) {
      if (to.peer == self || to.peer == holder_served_by_addition()) continue;
      copy_between_cores<W>(total_of(to.part, piece), slot(to.peer, self, 0));
    }
  }

  /// Where the owned part of one input lies. Nothing is copied unless it came from several ranks.
  const W* input_of(std::size_t stage, const Transfer& from, int i, Piece piece) {
    const Part owned = stages_[stage].owned;
    if (from.peer == channel_.rank()) {
      const std::span<const W> own = held(stage, i, from.part, piece);
      if (from.part == owned) return own.data();
      std::ranges::copy(own, received(stage, from.first_input + i, from.part, piece));
    } else if (stage == 0 && shared_ != nullptr) {
      return slot(from.peer, channel_.rank(), i);
    }
    return received(stage, from.first_input + i, owned, piece);
  }

  void add(std::size_t index, Piece piece) {
    const Stage& stage = stages_[index];
    const std::span inputs(reducer_.input_pointers_.room_for<const W*>(stage.inputs.size()),
                           stage.inputs.size());
    for (const Transfer& from : stage.receives) {
      for (int i = 0; i < from.input_count; ++i)
        inputs[from.first_input + i] = input_of(index, from, i, piece);
    }
    const int holder = holder_served_by_addition();
    W* const copy = holder == channel_.rank() ? nullptr : slot(holder, channel_.rank(), 0);
    for (int partial = 0; const Addition& addition : stage.additions) {
      add_partials<W>(inputs.subspan(addition.first_input, addition.merges.size()), addition.merges,
                      made(index, partial++, stage.owned, piece), stage.owned.size(piece.length),
                      copy);
    }
  }

  Reducer& reducer_;
  Channel& channel_;
  const std::vector<Stage>& stages_;
  HostMemory* shared_;
  std::span<const W* const> partials_;
  W* total_;
  std::size_t count_;
  /// The length of every piece but the last.
  std::size_t longest_;
};

Reducer::Reducer(Channel& channel, int leaves)
    : channel_(&channel),
      stages_(make_schedule(leaves, channel.size(), channel.rank(), channel.roster().host_of,
                            Swap::where_possible)),
      received_(stages_.size()),
      made_(stages_.size()) {
  const std::size_t most_partials = most_partials_of_a_rank(leaves, channel.size());
  piece_bytes_ = piece_bytes_for(most_partials, channel);
  if (fits_shared_memory(stages_.front(), most_partials)) shared_ = channel.host_memory();
}

template <class W>
void Reducer::run(std::span<const W* const> partials, W* total, std::size_t count) {
  if (count > 0) Pipeline<W>(*this, partials, total, count).run();
}

template void Reducer::run(std::span<const float* const>, float*, std::size_t);
template void Reducer::run(std::span<const double* const>, double*, std::size_t);

}  // namespace distinit::detail
