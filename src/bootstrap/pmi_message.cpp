#include "bootstrap/pmi_message.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace distinit::detail {

std::optional<PmiMessage> PmiMessage::parse(std::string_view line) {
  if (!line.starts_with("cmd=") || line.size() > longest_pmi_line) return std::nullopt;
  PmiMessage message;
  while (!line.empty()) {
    // A value may hold blanks, and is therefore the last field.
    const std::string_view word =
        line.starts_with("value=") ? line : line.substr(0, line.find(' '));
    line.remove_prefix(std::min(word.size() + 1, line.size()));
    // The text that MPICH adds to an abort has words that are no fields.
    if (const std::size_t equals = word.find('='); equals != std::string_view::npos)
      message.fields_.emplace(word.substr(0, equals), word.substr(equals + 1));
  }
  if (message.command().empty()) return std::nullopt;
  return message;
}

std::string_view PmiMessage::text(std::string_view field) const {
  const auto found = fields_.find(field);
  return found == fields_.end() ? std::string_view() : found->second;
}

std::optional<int> PmiMessage::number(std::string_view field) const {
  return parse_number<int>(text(field));
}

std::optional<std::string> LineBuffer::take_line() {
  const std::size_t end = pending_.find('\n');
  if (end > longest_pmi_line) return std::nullopt;
  std::string line = pending_.substr(0, end);
  pending_.erase(0, end + 1);
  return line;
}

bool LineBuffer::has_overflowed() const {
  return std::min(pending_.find('\n'), pending_.size()) > longest_pmi_line;
}

}  // namespace distinit::detail
