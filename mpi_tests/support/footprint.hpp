#pragma once

#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

namespace distinit::test {

/// What this process holds.
struct Footprint {
  std::int64_t heap_bytes = 0;
  std::int64_t resident_bytes = 0;
  std::int64_t files = 0;
  std::int64_t threads = 0;
  std::int64_t mappings = 0;
  /// The mappings that groups share with their hosts' other ranks.
  std::int64_t host_memories = 0;
};

/// Under a sanitizer, bytes and mappings say nothing about the program.
inline bool is_sanitized() {
  return dlsym(RTLD_DEFAULT, "__sanitizer_get_current_allocated_bytes") != nullptr;
}

inline Footprint footprint() {
  const auto entries_of = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  const auto heap = mallinfo2();
  Footprint now{.heap_bytes = static_cast<std::int64_t>(heap.uordblks + heap.hblkhd),
                .files = entries_of("/proc/self/fd"),
                .threads = entries_of("/proc/self/task")};
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  now.resident_bytes = pages * sysconf(_SC_PAGESIZE);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line); ++now.mappings) {
    if (line.find("/memfd:distinit-") != std::string::npos) ++now.host_memories;
  }
  return now;
}

}  // namespace distinit::test
