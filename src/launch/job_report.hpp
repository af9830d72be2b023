#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace distinit::cli {

/// What the ranks of one start of a job have reported, through support/job_events.hpp.
class JobReport {
 public:
  /// Takes the events out of the next piece of the launcher's stderr, and returns the rest. It
  /// holds back what may be the start of an event.
  [[nodiscard]] std::string filter(std::string_view piece);
  /// Returns what is still held back.
  [[nodiscard]] std::string flush();

  std::map<int, std::string> host_of_rank;
  std::optional<std::int64_t> first_step;
  std::optional<std::int64_t> last_step;
  /// The error of the rank that has failed first, if any has told it.
  std::string error;
  bool is_broken = false;
  std::optional<int> faulty_rank;
  std::string faulty_gpu;

 private:
  void record(std::string_view line);

  std::string held_;
};

}  // namespace distinit::cli
