#pragma once

#include <string>
#include <string_view>

// Makes users' text, such as a tensor's name or a program's output, safe to show in a report.

namespace distinit::cli {

/// Escapes, as \x1b or \u202e, whatever is not UTF-8, is illegal in XML, or would control a
/// terminal or the direction of the text. Line feeds and tabs stay.
[[nodiscard]] std::string printable(std::string_view text);

/// `printable`, and safe as the text or as a double-quoted attribute of an XML or HTML element.
[[nodiscard]] std::string as_markup(std::string_view text);

}  // namespace distinit::cli
