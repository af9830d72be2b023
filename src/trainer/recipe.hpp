#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <map>
#include <optional>
#include <string>

#include "corpus.hpp"
#include "settings.hpp"

namespace trainer {

/// The settings that a run's results depend on, by the names of their flags. All ranks must have
/// the same recipe, and so must a checkpoint and the run that resumes it.
using Recipe = std::map<std::string, std::string>;

[[nodiscard]] Recipe recipe_of(const Settings& settings, const Corpus& corpus, std::uint64_t seed);

/// Throws unless `other` has all values of `recipe`, and names each flag that differs. `other_name`
/// says where `other` came from, such as "rank 0".
void require_same(const Recipe& recipe, const Recipe& other, const std::string& other_name);

/// Collective. Throws on every rank unless all have rank 0's recipe.
void require_agreement(const distinit::Context& dist, const Recipe& recipe);

/// The seed in a checkpoint's recipe, if this host has the file and it is valid.
[[nodiscard]] std::optional<std::uint64_t> seed_of_checkpoint(const std::string& path);

}  // namespace trainer
