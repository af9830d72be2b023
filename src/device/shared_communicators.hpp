#pragma once

#include <distinit/context.hpp>

#include "device/communicator.hpp"

// The communicators that a program uses for NCCL calls of its own.

namespace distinit::detail::device {

enum class Scope { world, host };

/// Returns the communicator of the ranks in `scope` that have a GPU. The call is collective for the
/// whole job until it has succeeded once.
[[nodiscard]] Communicator& shared_communicator(const Context& dist, Scope scope);

/// These two implement `cuda::Communicator`'s `check` and `synchronize`.
void wait_until_queued(const Communicator& communicator, int result);
void wait_until_done(const Communicator& communicator, Stream stream);

/// Collective. Runs an `ncclAllReduce` on the world's communicator, and returns how many GPUs took
/// part. Every rank throws if NCCL cannot start or the sum is wrong.
[[nodiscard]] int try_nccl(const Context& dist);

}  // namespace distinit::detail::device
