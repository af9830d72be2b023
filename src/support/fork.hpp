#pragma once

#include <string_view>

// A rank's child process may read its context, but is not part of the job.

namespace distinit::detail {

/// From now on, a process that is forked from this one knows that it is a child.
void install_fork_handler();

/// For a child that was started with exec, where the fork handler has no effect.
void become_child_process() noexcept;

[[nodiscard]] bool is_child_process() noexcept;

/// Throws in a child. `call` is such as "barrier".
void refuse_in_child(std::string_view call);

}  // namespace distinit::detail
