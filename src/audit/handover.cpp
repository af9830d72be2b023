#include "audit/handover.hpp"

#include <chrono>
#include <distinit/log.hpp>
#include <map>
#include <optional>
#include <thread>

#include "support/clock.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

/// How long a rank may take to hear of the failure and to reach its exit.
constexpr std::chrono::seconds exit_timeout{5};
/// How long rank 0 may take, once it has answered, to hear all other ranks and to save their lines.
constexpr std::chrono::seconds saving_timeout{30};

// The kinds of message. Rank 0 acknowledges each piece, and an empty piece is a rank's last.
constexpr char piece_kind = 'p';
constexpr char acknowledgement_kind = 'a';
constexpr char release_kind = 'r';

std::optional<ControlMessages::Message> next_message(ControlMessages& messages,
                                                     std::chrono::seconds timeout) {
  for (const auto deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    messages.flush();
    if (auto message = messages.receive()) return message;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return std::nullopt;
}

}  // namespace

Handover::Handover(const Connection& connection)
    : messages_(connection.traffic(), tags::handover), size_(connection.world().size) {}

void Handover::send(const std::function<std::string()>& next_lines) {
  std::string unsent;
  bool has_records = false;
  for (auto timeout = exit_timeout;; timeout = saving_timeout) {
    if (unsent.empty()) unsent = next_lines();
    const bool is_last = unsent.empty();
    has_records = has_records || !is_last;
    messages_.send(
        {/*peer=*/0, piece_kind, /*number=*/0, unsent.substr(0, ControlMessages::longest_text)});
    unsent.erase(0, ControlMessages::longest_text);
    const auto answer = next_message(messages_, timeout);
    if (!answer && has_records) {
      log(LogLevel::warn,
          "rank 0 did not answer, so the trace may lack the records that were still waiting. "
          "Rank 0 writes them at each call of Audit's replicated, or when it hears of a failure");
    }
    if (!answer || answer->kind == release_kind) return;
    if (is_last) break;
  }
  next_message(messages_, saving_timeout);
}

std::vector<int> Handover::receive(
    const std::function<void(int rank, std::string_view line)>& take_line) {
  // For each rank that has more to send, the line that its last piece has begun.
  std::map<int, std::string> begun;
  for (int rank = 1; rank < size_; ++rank) begun[rank] = "";
  while (!begun.empty()) {
    const auto piece = next_message(messages_, exit_timeout);
    if (!piece) break;
    messages_.send({piece->peer, acknowledgement_kind, /*number=*/0, ""});
    std::string& text = begun[piece->peer] += piece->text;
    for (auto end = text.find('\n'); end != std::string::npos; end = text.find('\n')) {
      take_line(piece->peer, std::string_view(text).substr(0, end + 1));
      text.erase(0, end + 1);
    }
    if (piece->text.empty()) begun.erase(piece->peer);
  }
  std::vector<int> silent;
  silent.reserve(begun.size());
  for (const auto& [rank, text] : begun) silent.push_back(rank);
  return silent;
}

void Handover::release() {
  for (int rank = 1; rank < size_; ++rank) messages_.send({rank, release_kind, /*number=*/0, ""});
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  while (!messages_.flush() && Clock::now() < deadline) std::this_thread::yield();
}

}  // namespace distinit::detail
