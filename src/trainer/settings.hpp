#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trainer {

struct ModelShape {
  int vocabulary = 0;
  /// The length of a sample, and the most tokens in it to predict.
  int tokens = 0;
  int predictions = 0;
  int layers = 0;
  int hidden = 0;
  int heads = 0;
  int feed_forward = 0;
  /// The inner size of the next-sentence head.
  int pooled = 0;
};

enum class UpdateRule { sgd, adamw };

/// The values of distinit-train's flags.
struct Settings {
  std::string model{};
  ModelShape shape{};
  UpdateRule update_rule = UpdateRule::sgd;
  double learning_rate = 0;
  /// The samples of one step, over all ranks.
  int batch = 0;
  int leaves = 8;
  double dropout = 0.1;

  std::vector<std::string> data{};
  std::int64_t steps = 100;
  bool plain_sum = false;
  bool audit = true;
  std::int64_t audit_every = 1;

  std::string checkpoint{};
  std::string resume{};
  std::string init_from{};
  /// These intervals are in steps. With 0, the action happens only at the end.
  std::int64_t checkpoint_every = 0;
  std::int64_t validate_every = 100;
  std::int64_t report_every = 10;
};

/// The defaults of the model "small" or "bert-1".
[[nodiscard]] Settings settings_for(const std::string& model);

struct CommandLine {
  Settings settings{};
  /// The output of `--help` or `--version`.
  std::optional<std::string> help_text{};
  /// An error in the flags. It is not thrown, since MPI has yet to start and the error must reach
  /// the other ranks.
  std::optional<std::string> usage_error{};
};

/// Parses the command line, after `distinit::Flags` has removed distinit's own flags.
[[nodiscard]] CommandLine read_command_line(int argc, const char* const* argv);

}  // namespace trainer
