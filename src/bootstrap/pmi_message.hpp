#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

// The wire format of PMI-1, by which MPICH talks to its launcher. Flux's RFC 13 specifies it. A
// message is one line, such as "cmd=get kvsname=job key=address".

namespace distinit::detail {

/// MPICH's lines hold at most 1,024 bytes of value. The rest leaves room for lists of ranks.
inline constexpr std::size_t longest_pmi_line = 4096;

class PmiMessage {
 public:
  /// Returns nothing unless the line starts with a command. `line` has no line end.
  [[nodiscard]] static std::optional<PmiMessage> parse(std::string_view line);

  [[nodiscard]] std::string_view command() const { return text("cmd"); }
  /// Empty if the message lacks the field.
  [[nodiscard]] std::string_view text(std::string_view field) const;
  [[nodiscard]] std::optional<int> number(std::string_view field) const;

 private:
  std::map<std::string, std::string, std::less<>> fields_;
};

/// Cuts a stream of bytes into lines.
class LineBuffer {
 public:
  void append(std::string_view bytes) { pending_ += bytes; }

  /// Takes out the first line, without its end, if it is complete and not too long.
  [[nodiscard]] std::optional<std::string> take_line();

  /// Whether the first line is longer than `longest_pmi_line`. The stream cannot go on then.
  [[nodiscard]] bool has_overflowed() const;

 private:
  std::string pending_;
};

}  // namespace distinit::detail
