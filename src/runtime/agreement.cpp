// The last stage of start-up, in which the ranks share their errors and warnings.

#include "runtime/agreement.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "facts/processor.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// A property that must be equal on all ranks for the same bits. `traits_of` gives a rank's values.
struct Trait {
  std::string_view name;
  std::string_view remedy{};
};

constexpr auto all_traits = std::to_array<Trait>({
    {"thread count"},
    {"the kind of CPU",
     "; set the option portable (--portable, DISTINIT_PORTABLE=1), or use hosts of one kind"},
    {"device"},
});
using Traits = std::array<std::string, all_traits.size()>;

Traits traits_of(const RankPlan& plan, const Options& options) {
  const std::vector<Gpu>& gpus = plan.gpu.devices;
  return {counted(plan.threads.intra_op, "intra-op thread"), *options.portable ? "" : cpu_kind(),
          gpus.empty() ? "CPU" : "GPU " + in_quotes(gpus.front().name)};
}

/// The ranks reduce this first. If no rank has a warning and all traits are equal, they gather
/// nothing.
struct Summary {
  std::uint64_t traits_hash;
  std::uint64_t has_anything_to_report;
};

void merge_summaries(const std::byte* lower, const std::byte* upper, std::byte* result,
                     std::size_t /*bytes*/) {
  std::array<Summary, 2> both{};
  std::memcpy(&both[0], lower, sizeof(Summary));
  std::memcpy(&both[1], upper, sizeof(Summary));
  both[0].has_anything_to_report |=
      both[1].has_anything_to_report | (both[0].traits_hash ^ both[1].traits_hash);
  std::memcpy(result, both.data(), sizeof(Summary));
}

/// Logs each distinct warning once, with its ranks. A rank's warnings are separated by NUL.
void log_folded(const std::vector<std::string>& by_rank, const HostMap& host_map) {
  std::map<std::string_view, std::vector<int>> ranks_by_warning;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const std::string_view warning : split(by_rank[rank], '\0')) {
      if (!warning.empty()) ranks_by_warning[warning].push_back(rank);
    }
  }
  for (const auto& [warning, ranks] : ranks_by_warning) {
    log_verbatim(LogLevel::warn, fmt::format("{}: {}", host_map.describe(ranks), warning));
  }
}

void warn_of_differences(Channel& channel, const Traits& traits, std::string_view option,
                         Findings& findings) {
  for (std::size_t trait = 0; trait < traits.size(); ++trait) {
    const std::vector<std::string> by_rank = channel.gather(traits[trait]);
    if (std::ranges::count(by_rank, traits[trait]) == std::ssize(by_rank)) continue;
    findings.warnings.push_back(fmt::format(
        "{} is on, but ranks differ in {}, so the bits will depend on which rank computes a "
        "micro-batch{}\n  {}",
        option, all_traits[trait].name, all_traits[trait].remedy,
        channel.host_map().fold(by_rank)));
    log_verbatim(LogLevel::warn, findings.warnings.back());
  }
}

}  // namespace

void agree_on_errors(Channel& channel, const Findings& findings, ErrorKind kind) {
  channel.agree({.kind = "dist_init",
                 .failure = fmt::to_string(fmt::join(findings.errors, "; ")),
                 .failure_kind = kind});
}

void agree_on_warnings(Channel& channel, const Options& options, RankPlan& plan) {
  // A rank with a log handler logs its own warnings. The others send theirs to rank 0.
  std::string for_rank_zero;
  for (const std::string& warning : plan.findings.warnings) {
    if (has_log_handler()) {
      log(LogLevel::warn, warning);
    } else {
      for_rank_zero += warning + '\0';
    }
  }

  const bool wants_same_bits = *options.deterministic || *options.portable;
  const Traits traits = wants_same_bits ? traits_of(plan, options) : Traits{};
  Summary summary{hash_of(fmt::to_string(fmt::join(traits, "\n"))), for_rank_zero.size()};
  const auto collective = channel.enter(
      {.kind = "dist_init"}, std::as_writable_bytes(std::span(&summary, 1)), merge_summaries);
  if (summary.has_anything_to_report == 0) return;
  log_folded(channel.gather(for_rank_zero), channel.host_map());
  if (!wants_same_bits) return;
  warn_of_differences(channel, traits, *options.deterministic ? "deterministic" : "portable",
                      plan.findings);
}

}  // namespace distinit::detail
