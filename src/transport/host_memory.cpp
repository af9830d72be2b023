#include "transport/host_memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <utility>

#include "support/copies.hpp"
#include "support/entropy.hpp"

namespace distinit::detail {
namespace {

// Each rank's area holds a page with its outbox counter and skews, then two outboxes, and then two
// mailboxes for each round. A mailbox starts with its counter, which shares a cache line with the
// start of the message.
constexpr std::size_t page_bytes = 4096;
constexpr std::size_t skews_offset = 128;
constexpr std::size_t message_offset = 16;
constexpr std::size_t mailbox_bytes = HostMemory::message_bytes + 64;

std::atomic_ref<std::uint64_t> counter_at(std::byte* place) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(place));
}

std::string file_name(const ShmHandle& handle) {
  return fmt::format("distinit-{:016x}", handle.token);
}

int open_file(const ShmHandle& handle) {
  // In another PID namespace this path is some other process's file, so look before opening.
  const std::string path = fmt::format("/proc/{}/fd/{}", handle.process, handle.file);
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored)
           .string()
           .starts_with("/memfd:" + file_name(handle)))
    return -1;
  return ::open(path.c_str(), O_RDWR | O_CLOEXEC);
}

}  // namespace

HostMemory::HostMemory(std::vector<int> members, int rank, int rounds)
    : members_(std::move(members)), rank_(rank), rounds_(rounds) {}

HostMemory::~HostMemory() {
  close_file();
  if (base_ != nullptr) munmap(base_, total_bytes());
}

ShmHandle HostMemory::create() {
  ShmHandle handle{.process = getpid(), .token = random_bits()};
  // Beyond `ulimit -f`, ftruncate would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < total_bytes())
    return handle;
  file_ = memfd_create(file_name(handle).c_str(), MFD_CLOEXEC);
  if (file_ >= 0 && ftruncate(file_, static_cast<off_t>(total_bytes())) == 0) handle.file = file_;
  return handle;
}

bool HostMemory::map(const ShmHandle& handle) {
  if (handle.file < 0) return false;
  if (file_ < 0) file_ = open_file(handle);
  void* const base = mmap(nullptr, total_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (base != MAP_FAILED) base_ = static_cast<std::byte*>(base);
  return base_ != nullptr;
}

void HostMemory::close_file() {
  if (file_ >= 0) close(std::exchange(file_, -1));
}

bool HostMemory::reaches(int rank) const { return std::ranges::binary_search(members_, rank); }

void HostMemory::post(int to, int round, std::uint64_t sequence, std::span<const std::byte> header,
                      std::span<const std::byte> body) {
  std::byte* const box = mailbox(to, round, sequence);
  copy_between_cores(body, box + message_offset + header.size());
  std::ranges::copy(header, box + message_offset);
  counter_at(box).store(sequence, std::memory_order_release);
}

const std::byte* HostMemory::message(int round, std::uint64_t sequence) const {
  std::byte* const box = mailbox(rank_, round, sequence);
  return counter_at(box).load(std::memory_order_acquire) == sequence ? box + message_offset
                                                                     : nullptr;
}

void HostMemory::turn_outboxes(std::size_t skew) {
  ++turn_;
  // An unnecessary store would evict the cache line from the readers' cores.
  if (skew_of(rank_) != skew) skew_of(rank_) = skew;
}

std::byte* HostMemory::outbox(int rank) const {
  return area_of(rank) + page_bytes + turn_ % 2 * outbox_bytes + skew_of(rank);
}

void HostMemory::publish_outbox() {
  counter_at(area_of(rank_)).store(turn_, std::memory_order_release);
}

bool HostMemory::have_published(int first, int last) const {
  for (int rank = first; rank < last; ++rank) {
    if (counter_at(area_of(rank)).load(std::memory_order_acquire) < turn_) return false;
  }
  return true;
}

std::size_t HostMemory::area_bytes() const {
  const std::size_t mailbox_pages = (2 * mailbox_bytes * rounds_ + page_bytes - 1) / page_bytes;
  return (1 + mailbox_pages) * page_bytes + 2 * outbox_bytes;
}

std::byte* HostMemory::area_of(int rank) const {
  return base_ + (std::ranges::lower_bound(members_, rank) - members_.begin()) * area_bytes();
}

std::uint64_t& HostMemory::skew_of(int rank) const {
  return reinterpret_cast<std::uint64_t*>(area_of(rank) + skews_offset)[turn_ % 2];
}

std::byte* HostMemory::mailbox(int rank, int round, std::uint64_t sequence) const {
  return area_of(rank) + page_bytes + 2 * outbox_bytes +
         (2 * std::uint64_t(round) + sequence % 2) * mailbox_bytes;
}

}  // namespace distinit::detail
