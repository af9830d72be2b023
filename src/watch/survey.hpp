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

enum class Question : char { idle_time, waits, whereabouts };

/// Puts a question to all ranks, and answers theirs. It uses the job's private communicator, which
/// nobody else can reach. For one thread.
class Survey {
 public:
  /// By rank; nothing from one that has not answered in time.
  using Answers = std::vector<std::optional<std::string>>;

  /// Longer answers are cut.
  static constexpr std::size_t longest_answer = 16384;
  static constexpr std::chrono::seconds longest_time{6};

  Survey(const Connection& connection, std::function<std::string(Question)> answer);

  /// Answers the questions that have come. Returns whether messages are under way.
  bool serve();

  /// Asks this rank too. It calls `pause` between polls, and gives up if that returns false.
  [[nodiscard]] Answers ask(Question question, const std::function<bool()>& pause);

  /// Drops what has come.
  void drain() { messages_.drain(); }

 private:
  enum class Part : char { question, more, last };

  void send(int peer, Part part, std::uint64_t number, std::string_view text);
  void reply(int peer, std::uint64_t number, Question question);
  void take(int peer, Part part, std::string_view text);

  ControlMessages messages_;
  int rank_;
  int size_;
  std::function<std::string(Question)> answer_;

  // Of this rank's latest question.
  std::uint64_t number_ = 0;
  Answers begun_;
  Answers complete_;
  int begun_count_ = 0;
  int complete_count_ = 0;
};

}  // namespace distinit::detail
