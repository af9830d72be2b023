#pragma once

#include <distinit/context.hpp>

namespace distinit::detail {

/// Called by every rank at start-up. Ending a trace is collective, so a rank that never makes an
/// `Audit` must take part too.
void finish_trace_at_teardown(const Context& dist);

/// Whether an audit on this rank has logged a NaN or an infinity. Only the first one is logged.
[[nodiscard]] bool has_warned_of_non_finite(const Context& dist);

}  // namespace distinit::detail
