#include "launch/banner_filter.hpp"

#include <utility>

namespace distinit::cli {
namespace {

/// A banner begins and ends with this line.
constexpr std::string_view banner_border =
    "--------------------------------------------------------------------------\n";
constexpr std::size_t longest_banner = 1024;

bool is_reason_for_ending(std::string_view line) {
  // A progress bar may come before it on the same line.
  return line.find("distinit: error:") != std::string_view::npos ||
         line.find("distinit: the training is unfinished") != std::string_view::npos;
}

bool may_become_banner(std::string_view text) {
  return text.size() < longest_banner &&
         banner_border.starts_with(text.substr(0, banner_border.size()));
}

bool is_whole_banner(std::string_view text) {
  return text.size() >= 2 * banner_border.size() && text.ends_with(banner_border);
}

bool is_about_exit_status(std::string_view banner) {
  return banner.find("Primary job  terminated normally, but") != std::string_view::npos ||
         banner.find("one or more processes exited with non-zero status") != std::string_view::npos;
}

}  // namespace

std::string BannerFilter::filter(std::string_view piece) {
  std::string output;
  for (const char character : piece) {
    const bool is_held = has_seen_reason_ && (line_start_.empty() || !held_.empty());
    (is_held ? held_ : output) += character;
    if (!may_become_banner(held_)) output += flush();
    if (is_whole_banner(held_)) {
      const std::string banner = flush();
      if (!is_about_exit_status(banner)) output += banner;
    }

    if (line_start_.size() < longest_banner) line_start_ += character;
    if (character == '\n' || character == '\r') {
      has_seen_reason_ = has_seen_reason_ || is_reason_for_ending(line_start_);
      line_start_.clear();
    }
  }
  return output;
}

std::string BannerFilter::flush() { return std::exchange(held_, ""); }

}  // namespace distinit::cli
