#pragma once

#include <distinit/detail/device.hpp>

namespace distinit::detail {

/// Starts the operation of <distinit/detail/core.hpp> that `call` describes, with `result` in place
/// of the call's own. The values are in host memory, unless they have a `DeviceDispatch`.
Work start_operation(const Group& group, const DeviceCall& call, Result result, Label label,
                     Mode mode);

}  // namespace distinit::detail
