#pragma once

#include <nlohmann/json.hpp>

#include "plan/plan.hpp"
#include "support/hidden.hpp"

// Converts facts and plans to JSON, in which they travel between ranks and are saved to files. A
// missing field keeps its default, so that older files still open.

namespace distinit::detail {

using Json = nlohmann::ordered_json;

[[nodiscard]] DISTINIT_HIDDEN Json json_of(Settings settings);
[[nodiscard]] DISTINIT_HIDDEN Json json_of(RankFacts facts);
[[nodiscard]] DISTINIT_HIDDEN Json json_of(RankPlan plan);

/// These throw nlohmann's exceptions for a value of the wrong type.
[[nodiscard]] DISTINIT_HIDDEN Settings settings_from(const Json& json);
[[nodiscard]] DISTINIT_HIDDEN RankFacts facts_from(const Json& json);
[[nodiscard]] DISTINIT_HIDDEN RankPlan plan_from(const Json& json);

}  // namespace distinit::detail
