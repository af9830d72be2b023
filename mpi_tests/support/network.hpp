#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <thread>

namespace distinit::test {

/// What this pretend host has sent so far.
inline std::uint64_t bytes_sent_by_host() {
  std::uint64_t bytes = 0;
  std::ifstream("/sys/class/net/eth0/statistics/tx_bytes") >> bytes;
  return bytes;
}

/// Waits for that to reach `bytes`, without calling the library.
inline bool host_sends(std::uint64_t bytes, std::chrono::milliseconds patience) {
  const auto end = std::chrono::steady_clock::now() + patience;
  while (bytes_sent_by_host() < bytes && std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return bytes_sent_by_host() >= bytes;
}

}  // namespace distinit::test
