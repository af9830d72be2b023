// The transfers that follow a collective's opening exchange, and that many collectives share: the
// broadcast, the gathering of texts, and the set-up of shared memory.

#include <algorithm>

#include "collective/channel.hpp"

namespace distinit::detail {
namespace {

template <class T>
std::span<std::byte> bytes_at(T* values, std::size_t count = 1) {
  return std::as_writable_bytes(std::span(values, count));
}

}  // namespace

/// Sends the bytes down a binary tree, in pieces. A rank forwards one piece while it receives the
/// next. MPI's own broadcast is not used, because it cannot be cancelled after a fault.
Task Channel::broadcast_task(std::span<std::byte> bytes, int root) {
  static constexpr std::size_t piece_bytes = std::size_t{2} << 20U;
  const auto piece_at = [&](std::size_t start) {
    const std::span<std::byte> rest = bytes.subspan(std::min(start, bytes.size()));
    return rest.first(std::min(piece_bytes, rest.size()));
  };
  const int place = (rank() - root + size()) % size();
  const auto rank_at = [&](int other) { return (other + root) % size(); };

  for (std::size_t start = 0; start < bytes.size() + piece_bytes; start += piece_bytes) {
    if (place > 0) receive(rank_at((place - 1) / 2), /*tag=*/0, piece_at(start));
    for (int child = 2 * place + 1; start > 0 && child < std::min(2 * place + 3, size()); ++child)
      send(rank_at(child), /*tag=*/0, piece_at(start - piece_bytes));
    co_await transfers_done();
  }
}

Task Channel::broadcast_text(std::string& text, int root) {
  auto* const length = scratch_.room_for<std::uint64_t>(1);
  *length = text.size();
  co_await broadcast_task(bytes_at(length), root);
  texts_.assign(1, rank() == root ? text : std::string(*length, '\0'));
  co_await broadcast_task(bytes_at(texts_[0].data(), *length), root);
  text = std::move(std::exchange(texts_, {})[0]);
}

Task Channel::gather_texts(std::string text) {
  auto* const lengths = scratch_.room_for<std::uint64_t>(size());
  lengths[0] = text.size();
  texts_.clear();
  texts_.push_back(std::move(text));
  if (rank() != 0) {
    send(/*peer=*/0, /*tag=*/0, bytes_at(lengths));
    send(/*peer=*/0, /*tag=*/0, bytes_at(texts_[0].data(), lengths[0]));
    co_await transfers_done();
    texts_.clear();
    co_return;
  }

  texts_.resize(size());
  for (int peer = 1; peer < size(); ++peer) receive(peer, /*tag=*/0, bytes_at(lengths + peer));
  co_await transfers_done();
  for (int peer = 1; peer < size(); ++peer) {
    texts_[peer].resize(lengths[peer]);
    receive(peer, /*tag=*/0, bytes_at(texts_[peer].data(), lengths[peer]));
  }
  co_await transfers_done();
}

std::vector<std::string> Channel::gather(std::string_view text) {
  run(gather_texts(std::string(text)));
  return std::exchange(texts_, {});
}

void Channel::wait_until(const std::function<bool()>& done) {
  progress_->wait_for(queue_, [&done] { return done() ? PollResult::done : PollResult::blocked; });
}

/// Maps the group's shared memory. This runs in the group's first call, so an unused group costs
/// nothing. The host's first rank sends the file's handle to the others, and each replies whether
/// it could map the file. The first rank then tells them whether all could.
Task Channel::share_host_memory() {
  const std::vector<int> neighbours = host_map().on_host_of(rank());
  const bool is_first = rank() == neighbours.front();
  const std::span<const int> peers =
      is_first ? std::span(neighbours).subspan(1) : std::span(neighbours).first(1);
  auto memory = std::make_unique<HostMemory>(neighbours, rank(), static_cast<int>(rounds_.size()));

  // These messages borrow the `incoming_` envelope, which is unused now and outlives a failure.
  auto* const handle =
      new (incoming_.payload.data()) ShmHandle(is_first ? memory->create() : ShmHandle());
  for (const int peer : peers) {
    if (is_first) send(peer, /*tag=*/0, bytes_at(handle));
    if (!is_first) receive(peer, /*tag=*/0, bytes_at(handle));
  }
  co_await transfers_done();

  bool* const has_mapped = reinterpret_cast<bool*>(handle + 1);
  has_mapped[0] = memory->map(*handle);
  for (std::size_t i = 0; i < peers.size(); ++i) {
    if (is_first) receive(peers[i], /*tag=*/0, bytes_at(has_mapped + i + 1));
    if (!is_first) send(peers[i], /*tag=*/0, bytes_at(has_mapped));
  }
  co_await transfers_done();

  if (is_first) has_mapped[0] = std::count(has_mapped, has_mapped + neighbours.size(), false) == 0;
  for (const int peer : peers) {
    if (is_first) send(peer, /*tag=*/0, bytes_at(has_mapped));
    if (!is_first) receive(peer, /*tag=*/0, bytes_at(has_mapped));
  }
  co_await transfers_done();
  memory->close_file();
  if (has_mapped[0]) host_memory_ = std::move(memory);
}

}  // namespace distinit::detail
