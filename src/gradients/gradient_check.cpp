#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <distinit/detail/gradient_check.hpp>
#include <mutex>
#include <set>

#include "collective/job.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// What the ranks say of one parameter. Each flag is set if any rank sets it.
struct Tally {
  enum Flag : std::uint32_t {
    used = 1U << 0U,
    summed = 1U << 1U,
    not_summed = 1U << 2U,
    began_trainable = 1U << 3U,
    began_frozen = 1U << 4U,
    ended_trainable = 1U << 5U,
    switched_between_steps = 1U << 6U,
    fresh = 1U << 7U,
    forms_differ = 1U << 8U,
    values_differ = 1U << 9U,
  };

  std::uint32_t form = 0;
  std::uint32_t sample = 0;
  /// Of the ranks on which it is fresh.
  std::uint32_t digest = 0;
  std::uint32_t flags = 0;

  [[nodiscard]] bool has(Flag flag) const { return (flags & flag) != 0; }

  /// The loop's body may freeze a layer for some leaves only, so ranks may begin a step unalike.
  [[nodiscard]] bool shows_unequal_modules() const {
    return (has(summed) && (has(not_summed) || has(forms_differ))) ||
           (has(switched_between_steps) && has(began_trainable) && has(began_frozen));
  }
};

Tally tally_of(const ParameterReport& parameter, bool has_worked) {
  const double sample = std::isnan(parameter.sample) ? NAN : parameter.sample;
  Tally tally{.form = static_cast<std::uint32_t>(hash_of(parameter.form, hash_of(parameter.name))),
              .sample = static_cast<std::uint32_t>(mixed(std::bit_cast<std::uint64_t>(sample))),
              .digest = static_cast<std::uint32_t>(parameter.digest),
              .flags = parameter.is_summed ? Tally::summed : Tally::not_summed};
  if (parameter.is_used) tally.flags |= Tally::used;
  if (parameter.is_new) tally.flags |= Tally::fresh;
  // A rank without leaves never runs the loop's body, which may freeze and unfreeze layers.
  if (!has_worked) return tally;
  tally.flags |= parameter.began_trainable ? Tally::began_trainable : Tally::began_frozen;
  if (parameter.is_trainable) tally.flags |= Tally::ended_trainable;
  if (parameter.was_trainable != parameter.began_trainable)
    tally.flags |= Tally::switched_between_steps;
  return tally;
}

Tally merged(Tally tally, const Tally& other) {
  if (!tally.has(Tally::fresh)) tally.digest = other.digest;
  const bool digests_differ = other.has(Tally::fresh) && tally.digest != other.digest;
  tally.flags |= other.flags;
  if (tally.form != other.form) tally.flags |= Tally::forms_differ;
  if (tally.sample != other.sample || digests_differ) tally.flags |= Tally::values_differ;
  return tally;
}

void merge_tallies(const std::byte* lower, const std::byte* upper, std::byte* result,
                   std::size_t bytes) {
  const auto* const first = reinterpret_cast<const Tally*>(lower);
  std::transform(first, first + bytes / sizeof(Tally), reinterpret_cast<const Tally*>(upper),
                 reinterpret_cast<Tally*>(result), merged);
}

/// Why this rank's leaves cannot be summed; empty if they can.
std::string failure_of(const StepReport& report) {
  if (!report.changed.empty()) {
    return fmt::format(
        "parameter {} was added, removed or converted during step {}; change the module between "
        "steps, outside the loop over leaves",
        in_quotes(report.changed), report.step);
  }
  for (const ParameterReport& parameter : report.parameters) {
    if (parameter.is_summed || !parameter.is_used) continue;
    return fmt::format(
        "parameter {} got a gradient, but was frozen when step {} began; unfreeze it before the "
        "loop over leaves",
        in_quotes(parameter.name), report.step);
  }
  return "";
}

std::vector<Tally> tallies_of_all(Channel& channel, const StepReport& report, Label label) {
  std::vector<Tally> tallies(report.parameters.size());
  std::ranges::transform(report.parameters, tallies.begin(), [&](const ParameterReport& parameter) {
    return tally_of(parameter, report.has_worked);
  });

  const std::string failure = failure_of(report);
  const std::string arguments =
      fmt::format("step {} of a module with {}", report.step, counted(tallies.size(), "parameter"));
  const Call call{.kind = "GradientSum",
                  .label = label,
                  .same_site = true,
                  .arguments = arguments,
                  .failure = failure};
  std::span<Tally> rest = tallies;
  do {
    const auto part = rest.first(std::min(rest.size(), Channel::max_payload / sizeof(Tally)));
    channel.agree(call, std::as_writable_bytes(part), merge_tallies);
    rest = rest.subspan(part.size());
  } while (!rest.empty());
  return tallies;
}

void warn_of_repeated_step(const Context& dist, std::int64_t step) {
  static std::once_flag once;
  if (dist.rank() != 0) return;
  std::call_once(once, [&] {
    log(LogLevel::warn,
        fmt::format(
            "step {} is seeded a second time, so it repeats its random draws. Count steps "
            "through all epochs, and give each pass of a step a stream name of its own; the "
            "name \"\" keeps the same draws",
            step));
  });
}

}  // namespace

GradientCheck::GradientCheck(const Group& group, int leaves, std::optional<bool> unused_get_zeros,
                             Label label)
    : group_(group), leaves_(leaves), unused_get_zeros_(unused_get_zeros) {
  label_.assign(label);
}

std::vector<bool> GradientCheck::settle(const StepReport& report) {
  Channel& channel = channel_of(group_);
  const auto claim = channel.claim("GradientSum");
  const std::vector<Tally> tallies = tallies_of_all(channel, report, label_.get());

  std::vector<bool> gets_total(tallies.size());
  std::vector<std::string_view> unused;
  for (std::size_t i = 0; i < tallies.size(); ++i) {
    const Tally tally = tallies[i];
    const ParameterReport& parameter = report.parameters[i];
    if (tally.shows_unequal_modules()) {
      channel.fail_with_sides(
          ErrorKind::mismatch,
          fmt::format("the ranks' modules differ at step {}; make each change on all ranks",
                      report.step),
          fmt::format("{} is {} and {}", in_quotes(parameter.name), parameter.form,
                      parameter.began_trainable ? "requires a gradient" : "frozen"));
    }
    // A frozen one may be a table that each rank grows as it needs.
    if (tally.has(Tally::values_differ) && !tally.has(Tally::forms_differ))
      check_replica(parameter, tally.has(Tally::fresh), report.step);

    const bool is_trainable =
        tally.has(Tally::began_trainable) || tally.has(Tally::ended_trainable);
    const bool is_unused = tally.has(Tally::summed) && is_trainable && !tally.has(Tally::used);
    if (is_unused) unused.emplace_back(parameter.name);
    gets_total[i] = tally.has(Tally::used) || (is_unused && unused_get_zeros_.value_or(true));
  }
  if (std::ranges::any_of(tallies, [](Tally tally) { return tally.has(Tally::used); }))
    warn_of_unused(unused, report.step);
  if (!report.names_stream) note_step(report.step);
  is_first_step_ = false;
  return gets_total;
}

/// Only a warning for replicas that never agreed, and for those that unlike hardware may have
/// rounded apart.
void GradientCheck::check_replica(const ParameterReport& parameter, bool is_new,
                                  std::int64_t step) {
  const bool is_drift = is_first_step_ || !is_new;
  if (is_drift && has_warned_of_replicas_) return;
  const std::string problem = fmt::format(
      "parameter {} differs between ranks at step {}. Call broadcast_parameters after making or "
      "changing the module, and update it alike on all ranks",
      in_quotes(parameter.name), step);
  if (!is_drift || (!is_first_step_ && *group_.job().options.deterministic)) {
    channel_of(group_).fail_with_sides(
        ErrorKind::divergence, problem,
        parameter.is_new ? fmt::format("its values hash to {:016x}", parameter.digest)
                         : fmt::format("its first value is {}", parameter.sample));
  }
  has_warned_of_replicas_ = true;
  if (group_.rank() == 0) log_verbatim(LogLevel::warn, problem);
}

void GradientCheck::warn_of_unused(std::span<const std::string_view> names, std::int64_t step) {
  if (names.empty() || unused_get_zeros_ || group_.rank() != 0) return;
  if (std::exchange(has_warned_of_unused_, true)) return;
  log_verbatim(
      LogLevel::warn,
      fmt::format("no leaf of step {} used parameter {}{}. It gets a gradient of zeros, so "
                  "weight decay and momentum still move it. Pass unused=\"none\" to leave "
                  "it alone, as plain PyTorch does, or unused=\"zeros\" to keep this",
                  step, in_quotes(names.front()),
                  names.size() > 1 ? fmt::format(" or {} more", names.size() - 1) : ""));
}

void GradientCheck::note_step(std::int64_t step) {
  if (step >= run_begin_ && step <= run_last_) warn_of_repeated_step(Context(group_.job()), step);
  if (step <= run_last_ || step - 1 != run_last_) run_begin_ = step;
  run_last_ = step;
  note_seeding(Context(group_.job()), step, 0, leaves_ - 1);
}

void note_seeding(const Context& dist, std::int64_t step, int first, int last) {
  struct Seeded {
    std::mutex mutex;
    std::int64_t step = 0;
    std::set<std::int64_t> leaves;
  };
  auto& seeded = dist.job().attachments.get<Seeded>();
  bool is_repeated = false;
  {
    const std::scoped_lock lock(seeded.mutex);
    if (std::exchange(seeded.step, step) != step) seeded.leaves.clear();
    for (std::int64_t leaf = first; leaf <= last; ++leaf)
      is_repeated |= !seeded.leaves.insert(leaf).second;
  }
  if (is_repeated) warn_of_repeated_step(dist, step);
}

}  // namespace distinit::detail
