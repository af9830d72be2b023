#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <distinit/label.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The rules that LibTorch's and PyTorch's GradientSum share. Not part of the public API.

namespace distinit::detail {

/// One of a module's parameters on one rank, after that rank's leaves of a step.
struct ParameterReport {
  std::string name;
  /// Its type and shape, as text.
  std::string form;
  /// The first of its values, which shows replicas that have drifted apart.
  double sample = 0;
  /// It has not been compared across ranks yet, or has another shape. Then `digest` covers all its
  /// values.
  bool is_new = false;
  std::uint64_t digest = 0;
  bool is_summed = false;
  /// Whether it required a gradient when the last step ended, when this one began, and now.
  bool was_trainable = false;
  bool began_trainable = false;
  bool is_trainable = false;
  /// One of this rank's leaves gave it a gradient.
  bool is_used = false;
};

struct StepReport {
  std::int64_t step = 0;
  bool names_stream = false;
  /// This rank has computed a leaf.
  bool has_worked = false;
  /// A trained parameter that was added, removed, replaced or converted during the step.
  std::string changed{};
  std::vector<ParameterReport> parameters{};
};

class GradientCheck {
 public:
  /// `unused_get_zeros` is unset if the program has not chosen; they then do, with a warning.
  GradientCheck(const Group& group, int leaves, std::optional<bool> unused_get_zeros, Label label);

  /// Collective, before the sum. Says which parameters get their total as a gradient. All ranks
  /// throw if the sum would be wrong.
  [[nodiscard]] std::vector<bool> settle(const StepReport& report);

 private:
  void check_replica(const ParameterReport& parameter, bool is_new, std::int64_t step);
  void warn_of_unused(std::span<const std::string_view> names, std::int64_t step);
  void note_step(std::int64_t step);

  Group group_;
  int leaves_;
  std::optional<bool> unused_get_zeros_;
  StoredLabel label_;
  bool is_first_step_ = true;
  bool has_warned_of_unused_ = false;
  bool has_warned_of_replicas_ = false;
  /// The latest run of consecutive steps that named no stream.
  std::int64_t run_begin_ = 0;
  std::int64_t run_last_ = -1;
};

/// Warns once if leaves `first` to `last` of `step` were just seeded, again without a stream.
void note_seeding(const Context& dist, std::int64_t step, int first, int last);

}  // namespace distinit::detail
