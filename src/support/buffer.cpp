#include "support/buffer.hpp"

#include <atomic>

namespace distinit::detail {
namespace {

/// Set when a job fails with MPI transfers in flight. Freeing a `Buffer` is unsafe from then on.
std::atomic<bool> keeps_buffers = false;

}  // namespace

void keep_buffers_for_ever() noexcept { keeps_buffers = true; }

bool buffers_are_kept() noexcept { return keeps_buffers; }

}  // namespace distinit::detail
