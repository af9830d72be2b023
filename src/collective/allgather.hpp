#pragma once

#include "collective/channel.hpp"

namespace distinit::detail {

/// An allgather as the data of another collective, which `call` describes.
Work allgather_as(const Group& group, const Call& call, Values values, Result result, Mode mode);

/// The same within another task. It opens `call`.
Task allgather_task(Channel& channel, const Call& call, Values values, Result result);

}  // namespace distinit::detail
