#pragma once

#include <atomic>

namespace distinit::detail {

/// If it is set, each thread that has waited long in distinit calls it between polls. The
/// diagnostics thread sets it while it wants a thread's stack.
inline std::atomic<void (*)()> waiting_hook = nullptr;

}  // namespace distinit::detail
