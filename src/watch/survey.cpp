// Asks all ranks a question by point-to-point messages, which works while their programs are stuck.

#include "watch/survey.hpp"

#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

/// The time limit for the first part of an answer. The rest may take longer, since looking up the
/// symbols of large libraries is slow.
constexpr std::chrono::seconds time_to_answer{2};

}  // namespace

Survey::Survey(const Connection& connection, std::function<std::string(Question)> answer)
    : messages_(connection.traffic(), tags::survey),
      rank_(connection.world().rank),
      size_(connection.world().size),
      answer_(std::move(answer)) {}

bool Survey::serve() {
  while (const auto message = messages_.receive()) {
    const auto& [peer, kind, question_number, text] = *message;
    const auto part = static_cast<Part>(kind);
    if (part == Part::question && !text.empty()) {
      reply(peer, question_number, static_cast<Question>(text[0]));
    } else if (question_number == question_number_ && !begun_.empty()) {
      take(peer, part, text);
    }
  }
  return !messages_.flush();
}

Survey::Answers Survey::ask(Question question, const std::function<bool()>& pause) {
  ++question_number_;
  begun_ = complete_ = Answers(size_);
  begun_count_ = complete_count_ = 0;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_)
      send(peer, Part::question, question_number_, std::string(1, static_cast<char>(question)));
  }
  const Clock::time_point start = Clock::now();
  take(rank_, Part::last, answer_(question));

  for (serve(); complete_count_ < size_; serve()) {
    const auto patience = begun_count_ > complete_count_ ? longest_time : time_to_answer;
    if (Clock::now() - start > patience || !pause()) break;
  }
  begun_.clear();
  return std::exchange(complete_, {});
}

void Survey::send(int peer, Part part, std::uint64_t question_number, std::string_view text) {
  messages_.send({peer, static_cast<char>(part), question_number, std::string(text)});
}

void Survey::reply(int peer, std::uint64_t question_number, Question question) {
  constexpr std::size_t piece = ControlMessages::longest_text;
  // Stacks take a while, so an empty first part tells the asking rank to keep waiting.
  if (question == Question::stacks) {
    send(peer, Part::more, question_number, "");
    messages_.flush();
  }
  const std::string whole = answer_(question).substr(0, longest_answer);
  std::string_view rest = whole;
  for (; rest.size() > piece; rest.remove_prefix(piece))
    send(peer, Part::more, question_number, rest.substr(0, piece));
  send(peer, Part::last, question_number, rest);
}

void Survey::take(int peer, Part part, std::string_view text) {
  if (complete_[peer]) return;
  std::optional<std::string>& begun = begun_[peer];
  if (!begun) {
    begun.emplace();
    ++begun_count_;
  }
  begun->append(text.substr(0, longest_answer - begun->size()));
  if (part != Part::last) return;
  complete_[peer] = std::move(*begun);
  ++complete_count_;
}

}  // namespace distinit::detail
