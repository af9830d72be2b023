#pragma once

#include "collective/channel.hpp"

namespace distinit::detail {

/// Runs an allgather on behalf of another collective. The ranks compare `call`, and errors name it.
Work allgather_as(const Group& group, const Call& call, Values values, Result result, Mode mode);

/// The same as a part of another task. It begins by opening `call`.
Task allgather_task(Channel& channel, const Call& call, Values values, Result result);

}  // namespace distinit::detail
