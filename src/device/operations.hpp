#pragma once

#include <distinit/detail/device.hpp>

namespace distinit::detail {

/// Starts the operation of <distinit/detail/core.hpp> that `call` describes, with `result` in place
/// of the call's own. Its values are in host memory, unless they have a detour.
Work start_operation(const Group& group, const DeviceCall& call, Result result, Label label,
                     Mode mode);

}  // namespace distinit::detail
