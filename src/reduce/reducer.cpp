#include "reduce/reducer.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "support/cache_line.hpp"
#include "support/chunks.hpp"
#include "support/copies.hpp"

namespace distinit::detail {
namespace {

/// Over TCP, MPI sends a message of up to 64 KiB eagerly. For a longer one it first waits for an
/// answer, which queues behind the data that comes the other way, and the network stands idle.
constexpr std::size_t longest_message_bytes = std::size_t{60} << 10U;
/// The most pieces that are in flight on one hop.
constexpr std::size_t widest_window = 8;

/// Within one host, a piece should stay in the cache. Between hosts, each rank's part of a piece
/// should fill a message. In either case, one piece of all of a rank's partials may fill at most
/// half of its outbox, which is the shared memory that it writes.
std::size_t piece_bytes_for(std::size_t most_partials, const Channel& channel) {
  const bool is_one_host = channel.host_map().host_names.size() == 1;
  const std::size_t bytes_per_rank = is_one_host ? std::size_t{32} << 10U : longest_message_bytes;
  const std::size_t bytes =
      std::min(HostMemory::outbox_bytes / 2 / most_partials, bytes_per_rank * channel.size());
  return bytes / cache_line_bytes * cache_line_bytes;
}

/// The pieces in flight must hide the network's latency, and a progress thread's wait for a core.
/// Together they take at most the size of an outbox, which bounds the receive buffers.
std::size_t window_for(std::size_t bytes_per_piece) {
  return std::min(widest_window, HostMemory::outbox_bytes / bytes_per_piece);
}

/// The pieces take up to half of an outbox, so the padding of its slots must fit the other half.
bool fits_shared_memory(const Stage& first, std::size_t most_partials) {
  const std::size_t ranks = first.receives.size();
  return first.within_host && ranks > 1 &&
         ranks * most_partials * 2 * cache_line_bytes <= HostMemory::outbox_bytes / 2;
}

}  // namespace

/// The state of one call of `Reducer::run`. A piece makes two hops for each stage: first forwards
/// through all stages, and then backwards. A hop by MPI takes `window_` rounds, and a hop through
/// shared memory takes one.
class Reducer::Pipeline {
 public:
  Pipeline(Reducer& reducer, const Reduction& reduction, std::span<const std::byte* const> partials,
           std::size_t offset, std::byte* total, std::size_t count)
      : reducer_(reducer),
        channel_(*reducer.channel_),
        stages_(reducer.stages_),
        shared_(reducer.fits_host_memory_ ? channel_.host_memory() : nullptr),
        reduction_(reduction),
        element_bytes_(reduction.wide_bytes()),
        partials_(partials),
        offset_(offset),
        total_(total),
        count_(count),
        piece_elements_(std::min(reducer.piece_bytes_ / element_bytes_, count)),
        pieces_((count + piece_elements_ - 1) / piece_elements_),
        window_(std::min(reducer.window_, pieces_)) {}

  Task run(const IsReady* is_ready) {
    const std::size_t hops = 2 * stages_.size();
    // A total rests in shared memory for one more round, until its slot is needed again.
    const std::size_t last_delay = shared_ != nullptr ? delay_of(hops) : delay_of(hops) - 1;
    // With shared memory, these are this host's consecutive ranks, in order.
    const std::vector<Transfer>& members = stages_.front().receives;
    Transfers& transfers = channel_.transfers();
    // For each of the most recent rounds: how many transfers had started by then.
    std::array<std::uint64_t, widest_window> started{};

    for (std::size_t round = 0; round < pieces_ + last_delay; ++round) {
      if (is_ready != nullptr) co_await until([&] { return has_input(*is_ready, round); });
      start_transfers(round);
      started[round % window_] = transfers.started();
      if (shared_ != nullptr) {
        trade_in_shared_memory(piece_at(round, /*delay=*/0), piece_at(round, last_delay));
        co_await until(
            [&] { return shared_->have_published(members.front().peer, members.back().peer + 1); });
      }
      co_await until([&] { return transfers.test_first(started[(round + 1) % window_]); });
      add_all(round);
    }
  }

 private:
  struct Piece {
    std::size_t offset;
    std::size_t length;
    /// Which of the window's buffers the piece uses.
    std::size_t buffer;
  };

  /// The number of rounds that a piece takes for its first `hops`.
  [[nodiscard]] std::size_t delay_of(std::size_t hops) const {
    const std::size_t stages = stages_.size();
    std::size_t delay = 0;
    for (std::size_t hop = 0; hop < hops; ++hop) {
      const std::size_t stage = std::min(hop, 2 * stages - 1 - hop);
      if (hop >= stages && stages_[stage].is_swap) continue;
      delay += stage == 0 && shared_ != nullptr ? 1 : window_;
    }
    return delay;
  }

  /// The piece that entered the pipeline `delay` rounds before `round`, if there is one.
  [[nodiscard]] std::optional<Piece> piece_at(std::size_t round, std::size_t delay) const {
    if (round < delay || round - delay >= pieces_) return std::nullopt;
    const std::size_t offset = (round - delay) * piece_elements_;
    return Piece{offset, std::min(piece_elements_, count_ - offset), (round - delay) % window_};
  }

  /// The piece that ends its first `hops` in this round.
  [[nodiscard]] std::optional<Piece> piece_after(std::size_t hops, std::size_t round) const {
    return piece_at(round, delay_of(hops) - 1);
  }

  /// Whether this round's new piece has been written. If not, MPI advances the earlier pieces.
  [[nodiscard]] bool has_input(const IsReady& is_ready, std::size_t round) {
    const std::size_t end = offset_ + std::min(count_, (round + 1) * piece_elements_);
    if (is_ready(end * element_bytes_)) return true;
    static_cast<void>(channel_.transfers().test());
    return false;
  }

  void start_transfers(std::size_t round) {
    const std::size_t stages = stages_.size();
    for (std::size_t stage = shared_ != nullptr ? 1 : 0; stage < stages; ++stage) {
      if (const auto piece = piece_at(round, delay_of(stage))) send_partials(stage, *piece);
      if (const auto piece = piece_at(round, delay_of(2 * stages - 1 - stage)))
        send_totals(stage, *piece);
    }
  }

  void add_all(std::size_t round) {
    // Last stage first, since a stage reads the buffer that the one before it is about to reuse.
    for (std::size_t stage = stages_.size(); stage-- > 0;) {
      if (const auto piece = piece_after(stage + 1, round)) add(stage, *piece);
    }
    const auto finished = piece_after(2 * stages_.size() - 1, round);
    if (shared_ != nullptr && finished) return_in_shared_memory(*finished);
  }

  /// Where `part` starts within a piece, and its size, in bytes.
  [[nodiscard]] std::size_t start_of(Part part, Piece piece) const {
    return part.begin(piece.length) * element_bytes_;
  }
  [[nodiscard]] std::size_t bytes_of(Part part, Piece piece) const {
    return part.size(piece.length) * element_bytes_;
  }

  /// A stage's buffer is a table for each piece in flight, with one row for each partial. A row
  /// holds the part that this rank owns. Returns where `part` starts in row number `row`.
  std::byte* cell(Buffer& table, std::size_t rows, int row, const Stage& stage, Part part,
                  Piece piece) {
    // Rounding can make a part of the last, shorter piece slightly longer than usual, so a row has
    // two spare elements.
    const std::size_t width = (stage.owned.size(piece_elements_) + 2) * element_bytes_;
    return table.room_for<std::byte>(window_ * rows * width) + (piece.buffer * rows + row) * width +
           (start_of(part, piece) - start_of(stage.owned, piece));
  }

  /// Where one input of a stage is received.
  std::byte* received(std::size_t stage, int input, Part part, Piece piece) {
    return cell(reducer_.received_[stage], stages_[stage].inputs.size(), input, stages_[stage],
                part, piece);
  }

  /// Where one result of a stage goes. The last stage writes to the caller's total.
  std::byte* made(std::size_t stage, int partial, Part part, Piece piece) {
    if (stage + 1 == stages_.size()) return total_of(part, piece).data();
    return cell(reducer_.made_[stage], stages_[stage].additions.size(), partial, stages_[stage],
                part, piece);
  }

  /// One of the partials that this rank holds before `stage`.
  std::span<const std::byte> held(std::size_t stage, int partial, Part part, Piece piece) {
    return {stage == 0 ? partials_[partial] + (offset_ + piece.offset) * element_bytes_ +
                             start_of(part, piece)
                       : made(stage - 1, partial, part, piece),
            bytes_of(part, piece)};
  }

  [[nodiscard]] std::span<std::byte> total_of(Part part, Piece piece) const {
    return {total_ + piece.offset * element_bytes_ + start_of(part, piece), bytes_of(part, piece)};
  }

  void send(int peer, int tag, std::span<const std::byte> bytes) {
    for_each_chunk(bytes, longest_message_bytes,
                   [&](auto message) { channel_.send(peer, tag, message); });
  }

  void receive(int peer, int tag, std::span<std::byte> bytes) {
    for_each_chunk(bytes, longest_message_bytes,
                   [&](auto message) { channel_.receive(peer, tag, message); });
  }

  /// Each stage has two tags: an even one for its partials, and an odd one for its totals.
  void send_partials(std::size_t stage, Piece piece) {
    const auto tag = static_cast<int>(2 * stage);
    for (const Transfer& from : stages_[stage].receives) {
      for (int i = 0; from.peer != channel_.rank() && i < from.input_count; ++i) {
        const std::span room(received(stage, from.first_input + i, from.part, piece),
                             bytes_of(from.part, piece));
        receive(from.peer, tag, room);
      }
    }
    for (const Transfer& to : stages_[stage].sends) {
      for (int i = 0; to.peer != channel_.rank() && i < to.input_count; ++i) {
        send(to.peer, tag, held(stage, i, to.part, piece));
      }
    }
  }

  void send_totals(std::size_t stage, Piece piece) {
    if (stages_[stage].is_swap) return;
    const auto tag = static_cast<int>(2 * stage + 1);
    for (const Transfer& from : stages_[stage].sends) {
      if (from.peer == channel_.rank()) continue;
      receive(from.peer, tag, total_of(from.part, piece));
    }
    for (const Transfer& to : stages_[stage].receives) {
      if (to.peer != channel_.rank()) send(to.peer, tag, total_of(to.part, piece));
    }
  }

  /// The place in `holder`'s outbox for one of its partials, for the part that `owner` adds. The
  /// owner writes the total over the first partial. Each cache line then just moves back and forth
  /// between two cores, which is cheaper than invalidating a shared copy.
  [[nodiscard]] std::byte* slot(int holder, int owner, int partial) const {
    const std::vector<Transfer>& members = stages_.front().receives;
    // Two spare cache lines cover the rounding of this division, and of the parts' bounds.
    const std::size_t width =
        (reducer_.piece_bytes_ / members.size() / cache_line_bytes + 2) * cache_line_bytes;
    const std::size_t index = partial * members.size() + (owner - members.front().peer);
    return shared_->outbox(holder) + index * width;
  }

  /// Takes the totals of `backwards` out of this rank's slots, and fills them with the partials of
  /// `forwards`.
  void trade_in_shared_memory(std::optional<Piece> forwards, std::optional<Piece> backwards) {
    const int self = channel_.rank();
    // Slots then have the alignment of the user's buffer, which is usually the same on all ranks.
    shared_->turn_outboxes(bytes_into_line(total_));
    for (const Transfer& to : stages_.front().sends) {
      if (to.peer == self) continue;
      const int partials = forwards ? to.input_count : 0;
      trade_between_cores(slot(self, to.peer, /*partial=*/0),
                          backwards ? total_of(to.part, *backwards) : std::span<std::byte>(),
                          partials > 0 ? held(/*stage=*/0, /*partial=*/0, to.part, *forwards)
                                       : std::span<const std::byte>());
      for (int i = 1; i < partials; ++i)
        copy_between_cores(held(/*stage=*/0, i, to.part, *forwards), slot(self, to.peer, i));
    }
    shared_->publish_outbox();
  }

  /// If shared memory carries the only stage, the addition also writes the total to the next rank's
  /// slot, which saves one copy. Returns that rank, or otherwise this rank itself.
  [[nodiscard]] int holder_served_by_addition() const {
    const bool is_only_stage = shared_ != nullptr && stages_.size() == 1;
    return is_only_stage ? (channel_.rank() + 1) % channel_.size() : channel_.rank();
  }

  /// Copies this rank's part of the total to the slots of the host's other ranks.
  void return_in_shared_memory(Piece piece) {
    const int self = channel_.rank();
    for (const Transfer& to : stages_.front().receives) {
      if (to.peer == self || to.peer == holder_served_by_addition()) continue;
      copy_between_cores(total_of(to.part, piece), slot(to.peer, self, /*partial=*/0));
    }
  }

  /// Where the owned part of one input lies. Nothing is copied unless it came from several ranks.
  const std::byte* input_of(std::size_t stage, const Transfer& from, int i, Piece piece) {
    const Part owned = stages_[stage].owned;
    if (from.peer == channel_.rank()) {
      const std::span<const std::byte> own = held(stage, i, from.part, piece);
      if (from.part == owned) return own.data();
      std::ranges::copy(own, received(stage, from.first_input + i, from.part, piece));
    } else if (stage == 0 && shared_ != nullptr) {
      return slot(from.peer, channel_.rank(), i);
    }
    return received(stage, from.first_input + i, owned, piece);
  }

  void add(std::size_t index, Piece piece) {
    const Stage& stage = stages_[index];
    const std::span inputs(reducer_.input_pointers_.room_for<const std::byte*>(stage.inputs.size()),
                           stage.inputs.size());
    for (const Transfer& from : stage.receives) {
      for (int i = 0; i < from.input_count; ++i)
        inputs[from.first_input + i] = input_of(index, from, i, piece);
    }
    const int holder = holder_served_by_addition();
    std::byte* const copy =
        holder == channel_.rank() ? nullptr : slot(holder, channel_.rank(), /*partial=*/0);
    for (int partial = 0; const Addition& addition : stage.additions) {
      reduction_.reduce(inputs.subspan(addition.first_input, addition.merges.size()),
                        addition.merges, made(index, partial++, stage.owned, piece),
                        stage.owned.size(piece.length), copy);
    }
  }

  Reducer& reducer_;
  Channel& channel_;
  const std::vector<Stage>& stages_;
  HostMemory* shared_;
  const Reduction& reduction_;
  std::size_t element_bytes_;
  std::span<const std::byte* const> partials_;
  std::size_t offset_;
  std::byte* total_;
  std::size_t count_;
  /// The length of every piece but the last.
  std::size_t piece_elements_;
  std::size_t pieces_;
  /// How many pieces are in flight on each hop that MPI carries.
  std::size_t window_;
};

Reducer::Reducer(Channel& channel, int leaves)
    : channel_(&channel),
      stages_(make_schedule(leaves, channel.size(), channel.rank(), channel.host_map().host_of,
                            Swap::where_possible)),
      received_(stages_.size()),
      made_(stages_.size()) {
  const std::size_t most_partials = most_partials_of_a_rank(leaves, channel.size());
  piece_bytes_ = piece_bytes_for(most_partials, channel);
  window_ = window_for(piece_bytes_ * most_partials);
  fits_host_memory_ = fits_shared_memory(stages_.front(), most_partials);
}

Task Reducer::run(Reduction reduction, std::span<const std::byte* const> partials,
                  std::size_t offset, std::byte* total, std::size_t count,
                  const IsReady* is_ready) {
  if (count == 0) co_return;
  Pipeline pipeline(*this, reduction, partials, offset, total, count);
  co_await pipeline.run(is_ready);
}

}  // namespace distinit::detail
