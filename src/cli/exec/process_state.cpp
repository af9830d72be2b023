#include "cli/exec/process_state.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "facts/emulator.hpp"
#include "launch/program.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

bool is_open_descriptor(int descriptor) { return fcntl(descriptor, F_GETFD) != -1; }

std::set<int> open_descriptors() {
  std::set<int> descriptors;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    descriptors.insert(detail::parse_number<int>(entry.path().filename().native()).value_or(-1));
  }
  // Drop the descriptor that the directory iterator used.
  std::erase_if(descriptors, std::not_fn(is_open_descriptor));
  return descriptors;
}

}  // namespace

ProcessState::ProcessState()
    : environment_(detail::read_environment()), descriptors_(open_descriptors()) {
  pthread_sigmask(SIG_SETMASK, nullptr, &blocked_);
  for (int number = 1; number < NSIG; ++number) {
    if (struct sigaction action{}; sigaction(number, nullptr, &action) == 0) {
      ignores_signal_[number] = action.sa_handler == SIG_IGN;
    }
  }
}

void ProcessState::exec(std::span<const std::string> program, detail::Environment variables) const {
  variables.insert(environment_.begin(), environment_.end());
  // If MPI_Finalize has closed the socket to the launcher, the program may reuse its number.
  const auto to_launcher = detail::parse_number<int>(variables["PMI_FD"]);
  if (!to_launcher || !is_open_descriptor(*to_launcher)) variables.erase("PMI_FD");
  std::vector<std::string> assignments;
  assignments.reserve(variables.size());
  for (const auto& [name, value] : variables) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }

  const auto words = in_emulator(detail::emulator_command(), program, variables);
  std::fflush(nullptr);
  for (const int descriptor : open_descriptors()) {
    if (!descriptors_.contains(descriptor)) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  for (const auto& [number, is_ignored] : ignores_signal_) {
    std::signal(number, is_ignored ? SIG_IGN : SIG_DFL);
  }
  pthread_sigmask(SIG_SETMASK, &blocked_, nullptr);
  execvpe(words[0].c_str(), detail::pointers_to(words).data(),
          detail::pointers_to(assignments).data());

  const int code = errno;
  detail::fail_input("cannot run {}: {}", detail::in_quotes(program[0]),
                     code == ENOENT
                         ? "the interpreter that it names is missing; check its #! line, "
                           "and that its lines do not end in CR LF"
                         : detail::system_message(code));
}

}  // namespace distinit::cli
