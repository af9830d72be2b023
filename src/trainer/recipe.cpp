// A recipe holds the settings that the results of distinit-train depend on. This file compares it
// between ranks, and with a checkpoint's.

#include "recipe.hpp"

#include <distinit/collectives.hpp>

#include "files.hpp"
#include "refuse.hpp"
#include "safetensors.hpp"

namespace trainer {

Recipe recipe_of(const Settings& settings, const Corpus& corpus, std::uint64_t seed) {
  return {{"model", settings.model},
          {"data", corpus.fingerprint()},
          {"seed", fmt::format("{}", seed)},
          {"batch", fmt::format("{}", settings.batch)},
          {"leaves", fmt::format("{}", settings.leaves)},
          {"learning-rate", fmt::format("{}", settings.learning_rate)},
          {"dropout", fmt::format("{}", settings.dropout)}};
}

void require_same(const Recipe& recipe, const Recipe& other, const std::string& other_name) {
  const auto theirs = [&](const std::string& flag) {
    return other.contains(flag) ? other.at(flag) : "none";
  };
  std::string differences;
  for (const auto& [flag, value] : recipe) {
    // Another model tokenizes the same text differently.
    const bool follows_from_model = flag == "data" && theirs("model") != recipe.at("model");
    if (value == theirs(flag) || follows_from_model) continue;
    if (!differences.empty()) differences += ", ";
    differences += flag == "data"
                       ? fmt::format("other --data (fingerprint {}, not {})", theirs(flag), value)
                       : fmt::format("--{} {} (not {})", flag, theirs(flag), value);
  }
  if (!differences.empty())
    refuse("{} has {}; pass the values that it has", other_name, differences);
}

void require_agreement(const distinit::Context& dist, const Recipe& recipe) {
  Recipe first = recipe;
  for (auto& [flag, value] : first) distinit::broadcast(dist, value);
  distinit::on_every_rank(dist, [&] { require_same(recipe, first, "rank 0"); });
}

std::optional<std::uint64_t> seed_of_checkpoint(const std::string& path) {
  // A pipe is not opened here, since that would block or consume its contents.
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return std::nullopt;
  try {
    std::ifstream file = open_for_reading(path);
    return std::stoull(safetensors::read_header(file, path).metadata.at("seed"));
  } catch (const std::exception&) {
    return std::nullopt;  // Loading it will tell every rank what is wrong.
  }
}

}  // namespace trainer
