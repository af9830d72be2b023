#pragma once

#include <string>
#include <string_view>

namespace distinit::cli {

/// Open MPI's launcher reports a rank's exit status in banners, which bury the rank's own message.
/// This removes those banners once distinit has said why the job ends. All other output passes.
class BannerFilter {
 public:
  /// Takes the next piece of the launcher's stderr, and returns what to show. It holds back what
  /// may be the start of a banner.
  [[nodiscard]] std::string filter(std::string_view piece);
  /// Returns what is still held back.
  [[nodiscard]] std::string flush();

 private:
  /// The first characters of the current line.
  std::string line_start_;
  std::string held_;
  bool has_seen_reason_ = false;
};

}  // namespace distinit::cli
