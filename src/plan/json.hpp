#pragma once

#include <nlohmann/json.hpp>

#include "plan/plan.hpp"
#include "support/hidden.hpp"

// The JSON form of facts and plans, in which they travel between ranks and are saved. A field that
// is missing keeps its default, so that older files still open.

namespace distinit::detail {

using Json = nlohmann::ordered_json;

[[nodiscard]] DISTINIT_HIDDEN Json json_of(const Settings& settings);
[[nodiscard]] DISTINIT_HIDDEN Json json_of(const RankFacts& facts);
[[nodiscard]] DISTINIT_HIDDEN Json json_of(const RankPlan& plan);

/// These throw nlohmann's exceptions for a value of the wrong type.
[[nodiscard]] DISTINIT_HIDDEN Settings settings_from(const Json& json);
[[nodiscard]] DISTINIT_HIDDEN RankFacts facts_from(const Json& json);
[[nodiscard]] DISTINIT_HIDDEN RankPlan plan_from(const Json& json);

}  // namespace distinit::detail
