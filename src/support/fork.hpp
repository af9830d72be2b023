#pragma once

#include <string_view>

// Tells a rank from its child processes, such as a data loader's workers. A child may read the
// rank's context, but it is not part of the job and must not communicate.

namespace distinit::detail {

/// From now on, a process that is forked from this one knows that it is a child.
void install_fork_handler();

/// Marks this process as a child. It is needed after exec, which discards the fork handler's mark.
void become_child_process() noexcept;

[[nodiscard]] bool is_child_process() noexcept;

/// Throws if this process is a child. `call` names the refused function, such as "barrier".
void refuse_in_child(std::string_view call);

}  // namespace distinit::detail
