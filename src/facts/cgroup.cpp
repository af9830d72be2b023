// Finds this process's cgroups through /proc, and reads the CPU quotas that limit its thread count.

#include "facts/cgroup.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdint>

#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

struct Membership {
  std::string_view path;
  bool is_v1;
};

bool lists_cpu(std::string_view controllers) {
  return std::ranges::count(split(controllers, ','), "cpu") > 0;
}

/// Finds the process's cgroup for the `cpu` controller in lines of the form "ID:CONTROLLERS:PATH".
/// A v1 line wins, because a hybrid host also has a v2 line while `cpu` is still on v1.
std::optional<Membership> cpu_membership(std::string_view cgroups) {
  std::optional<Membership> unified;
  for (const std::string_view line : split(cgroups, '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::string_view path = trimmed(line.substr(fields[0].size() + fields[1].size() + 2));
    if (lists_cpu(fields[1])) return Membership{.path = path, .is_v1 = true};
    if (fields[1].empty()) unified = Membership{.path = path, .is_v1 = false};
  }
  return unified;
}

/// mountinfo writes blanks and backslashes as three octal digits.
std::string unescaped(std::string_view field) {
  std::string text;
  for (std::size_t i = 0; i < field.size(); ++i) {
    const std::string_view digits = field.substr(i + 1, 3);
    if (field[i] == '\\' && digits.size() == 3 &&
        digits.find_first_not_of("01234567") == std::string_view::npos) {
      text += static_cast<char>(std::stoi(std::string(digits), nullptr, 8));
      i += 3;
    } else {
      text += field[i];
    }
  }
  return text;
}

std::vector<std::string> folders_upwards(const std::string& mount_point, std::string_view path) {
  constexpr std::size_t deepest = 256;
  std::vector<std::string> folders{mount_point};
  for (const std::string_view name : split(path, '/')) {
    // The group lies outside this cgroup namespace, so only the mount's own quota is visible.
    if (name == "..") return {mount_point};
    if (name.empty() || folders.size() > deepest) continue;
    folders.push_back(fmt::format("{}/{}", folders.back(), name));
  }
  std::ranges::reverse(folders);
  return folders;
}

}  // namespace

std::vector<std::string> cpu_cgroup_folders(std::string_view cgroups, std::string_view mounts) {
  const auto membership = cpu_membership(cgroups);
  if (!membership) return {};

  std::vector<std::string> fallback;
  for (const std::string_view line : split(mounts, '\n')) {
    // "ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAGS...] - TYPE SOURCE SUPER_OPTIONS"
    const auto fields = split(trimmed(line), ' ');
    if (fields.size() < 10) continue;
    const std::string_view type = fields[fields.size() - 3];
    if (membership->is_v1 ? type != "cgroup" || !lists_cpu(fields.back()) : type != "cgroup2") {
      continue;
    }
    // A container mounts its own group as the top, yet /proc may show the group's path on the host.
    const std::string top = fields[3] == "/" ? "" : unescaped(fields[3]);
    if (fmt::format("{}/", membership->path).starts_with(top + '/')) {
      return folders_upwards(unescaped(fields[4]), membership->path.substr(top.size()));
    }
    fallback = {unescaped(fields[4])};
  }
  return fallback;
}

std::optional<double> parse_cpu_quota(std::string_view text) {
  const std::string_view both = trimmed(text);
  const std::size_t gap = std::min(both.find_first_of(" \t\r\n"), both.size());
  const auto quota = parse_number<std::int64_t>(both.substr(0, gap));
  const auto period = parse_number<std::int64_t>(trimmed(both.substr(gap)));
  if (!quota || !period || *quota <= 0 || *period <= 0) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

std::vector<CpuQuota> read_cpu_quotas(const std::string& root) {
  std::vector<CpuQuota> quotas;
  for (const std::string& path :
       cpu_cgroup_folders(read_system_file(root + "/proc/self/cgroup"),
                          read_system_file(root + "/proc/self/mountinfo"))) {
    const std::string folder = root + path;
    std::string text = read_system_file(folder + "/cpu.max");
    if (text.empty()) {
      text = fmt::format("{} {}", read_system_file(folder + "/cpu.cfs_quota_us"),
                         read_system_file(folder + "/cpu.cfs_period_us"));
    }
    // Containers see different groups under one path, so the inode names the group.
    struct stat status{};
    const auto cpus = parse_cpu_quota(text);
    if (cpus && stat(folder.c_str(), &status) == 0) {
      quotas.push_back({fmt::format("{}:{}", status.st_dev, status.st_ino), *cpus});
    }
  }
  return quotas;
}

}  // namespace distinit::detail
