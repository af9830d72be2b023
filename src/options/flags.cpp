// Removes distinit's own flags, such as --seed 1 or --no-strict, from a program's command line. The
// values stay text here. They are validated at start-up, where an error can reach all ranks.

#include <fmt/format.h>

#include <algorithm>
#include <distinit/options.hpp>

#include "options/table.hpp"
#include "options/values.hpp"

namespace distinit {
namespace {

/// Reads one distinit flag from the front of `words`. Returns how many words it used, or 0 if the
/// first word is not such a flag.
std::size_t take_flag(std::span<char* const> words, Flags& flags) {
  const std::string_view word = words[0];
  const std::size_t equals = word.find('=');
  const std::string_view next = words.size() > 1 ? words[1] : "--";

  for (const detail::OptionSpec& spec : detail::option_table()) {
    const auto set = [&](std::string_view value, std::size_t words_used) {
      flags.set(std::string(spec.name), std::string(value));
      return words_used;
    };
    if (spec.field.is_switch && word == "--no-" + spec.flag().substr(2)) return set("off", 1);
    if (word.substr(0, equals) != spec.flag()) continue;
    if (equals != std::string_view::npos) return set(word.substr(equals + 1), 1);
    if (spec.field.is_switch) return detail::parse_switch(next) ? set(next, 2) : set("on", 1);
    return next.starts_with("--") ? set("", 1) : set(next, 2);
  }
  return 0;
}

}  // namespace

Flags::Flags(int& argc, char** argv) {
  if (argc < 1) return;
  std::span<char* const> rest(argv + 1, argv + argc);
  int kept = 1;
  for (bool past_dashes = false; !rest.empty();) {
    past_dashes = past_dashes || std::string_view(rest[0]) == "--";
    const std::size_t words_used = past_dashes ? 0 : take_flag(rest, *this);
    if (words_used == 0) argv[kept++] = rest[0];
    rest = rest.subspan(std::max<std::size_t>(words_used, 1));
  }
  if (kept < argc) argv[kept] = nullptr;
  argc = kept;
}

std::string Flags::help() {
  std::string text = "distinit's options (each also a variable, such as DISTINIT_GPU_OVERFLOW):\n";
  for (const detail::OptionSpec& spec : detail::option_table()) {
    const std::string usage = spec.flag() + (spec.field.is_switch ? "[=on|off]" : " VALUE");
    text += fmt::format("  {:<35}{}", usage, spec.help);
    if (!spec.field.is_switch) text += fmt::format("\n  {:<37}{}", "", spec.allowed);
    text += spec.default_text.empty() ? "\n" : fmt::format(" [{}]\n", spec.default_text);
  }
  return text;
}

}  // namespace distinit
