// Detects QEMU's user-mode emulator, in which `distinit check --cpus` runs a program on other CPUs.

#include "facts/emulator.hpp"

#include <algorithm>
#include <filesystem>

#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail {

std::vector<std::string> emulator_command() {
  // QEMU fakes /proc/self to show the emulated program, while /proc/thread-self shows QEMU itself.
  std::error_code ignored;
  const auto executable = std::filesystem::read_symlink("/proc/thread-self/exe", ignored);
  if (!executable.filename().string().starts_with("qemu-x86_64")) return {};
  const std::string whole = read_system_file("/proc/thread-self/cmdline");
  const std::string own = read_system_file("/proc/self/cmdline");
  const auto words = split(whole, '\0');
  std::vector<std::string> command{executable};
  for (auto i = 1; i < std::ssize(words) - std::ssize(split(own, '\0')); ++i)
    command.emplace_back(words[i]);
  // Without -cpu, the kernel has started QEMU through binfmt, and will do so for the next program
  // too.
  if (std::ranges::count(command, "-cpu") == 0 || !exists(executable, ignored)) command.clear();
  return command;
}

}  // namespace distinit::detail
