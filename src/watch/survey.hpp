#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/clock.hpp"
#include "transport/connection.hpp"
#include "transport/control_messages.hpp"

namespace distinit::detail {

enum class Question : char { idle_time, waits, stacks };

/// Lets the diagnostics thread ask all ranks a question, and answer the questions of other ranks.
/// It is not a collective: it works while the ranks' programs are stuck, and gives up on ranks that
/// stay silent. A long answer travels in parts, on the job's private communicator. Only one thread
/// may use it.
class Survey {
 public:
  /// The answers by rank. A rank that has not answered in time has no value.
  using Answers = std::vector<std::optional<std::string>>;

  /// In bytes. Longer answers are cut.
  static constexpr std::size_t longest_answer = 16384;
  static constexpr std::chrono::seconds longest_time{6};

  Survey(const Connection& connection, std::function<std::string(Question)> answer);

  /// Answers the questions that have arrived. Returns whether any message is still being sent.
  bool serve();

  /// Asks all ranks, including this one. It calls `pause` between polls, and gives up if that
  /// returns false.
  [[nodiscard]] Answers ask(Question question, const std::function<bool()>& pause);

  /// Discards the messages that have arrived.
  void drain() { messages_.drain(); }

 private:
  enum class Part : char { question, more, last };

  void send(int peer, Part part, std::uint64_t question_number, std::string_view text);
  void reply(int peer, std::uint64_t question_number, Question question);
  void take(int peer, Part part, std::string_view text);

  ControlMessages messages_;
  int rank_;
  int size_;
  std::function<std::string(Question)> answer_;

  // The number of this rank's latest question, and the partial and complete answers to it.
  std::uint64_t question_number_ = 0;
  Answers begun_;
  Answers complete_;
  int begun_count_ = 0;
  int complete_count_ = 0;
};

}  // namespace distinit::detail
