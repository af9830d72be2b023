#pragma once

#include <nlohmann/json.hpp>

#include "plan/plan.hpp"

// The JSON form of facts and plans, in which they travel between ranks and are saved. A field that
// is missing keeps its default, so that older files still open.

namespace distinit::detail {

using Json = nlohmann::ordered_json;

[[nodiscard]] Json json_of(const Settings& settings);
[[nodiscard]] Json json_of(const RankFacts& facts);
[[nodiscard]] Json json_of(const RankPlan& plan);

/// These throw nlohmann's exceptions for a value of the wrong type.
[[nodiscard]] Settings settings_from(const Json& json);
[[nodiscard]] RankFacts facts_from(const Json& json);
[[nodiscard]] RankPlan plan_from(const Json& json);

}  // namespace distinit::detail
