#include "gpu.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <random>
#include <thread>

#include "machine.hpp"
#include "support/immortal.hpp"

namespace distinit::mock {

using Knowledge = decltype(Mark::after);

struct Stream {
  std::deque<Task> tasks;
  std::uint64_t done = 0;
  Knowledge known;
};

namespace {

struct PastUse {
  Use use;
  const Stream* stream;
  std::uint64_t number;
  const char* what;
};

struct Block {
  Allocation allocation;
  std::vector<PastUse> uses{};
};

struct MadeUpGpu {
  std::recursive_mutex mutex;
  std::condition_variable_any has_work;
  std::mt19937 random{static_cast<unsigned>(number("MOCK_SEED", 0, 1))};
  std::map<const void*, Block> blocks;
  std::list<Stream> streams{1};
  Knowledge known_to_host;
  std::map<std::string, long> counters;
  bool is_running = false;
  std::atomic<bool> has_unloaded = false;
};

MadeUpGpu& gpu() { return detail::immortal<MadeUpGpu>(); }

Block* block_at(const void* pointer) {
  const auto above = gpu().blocks.upper_bound(pointer);
  if (above == gpu().blocks.begin()) return nullptr;
  Block& below = std::prev(above)->second;
  return pointer < below.allocation.start + below.allocation.bytes ? &below : nullptr;
}

void learn(Knowledge& known, const Knowledge& more) {
  for (const auto& [stream, number] : more) known[stream] = std::max(known[stream], number);
}

bool knows(const Knowledge& known, const Stream* stream, std::uint64_t number) {
  const auto found = known.find(stream);
  return found != known.end() && found->second >= number;
}

const std::byte* end_of(const Use& use) {
  return static_cast<const std::byte*>(use.start) + use.bytes;
}

bool clash(const Use& one, const Use& other) {
  return (one.writes || other.writes) && one.start < end_of(other) && other.start < end_of(one);
}

void note_use(Stream& stream, const char* what, const Use& use) {
  Block* const block = block_at(use.start);
  if (block == nullptr || end_of(use) > block->allocation.start + block->allocation.bytes)
    misuse(fmt::format("{} touches memory outside an allocation", what));
  const std::uint64_t number = stream.known[&stream];
  std::erase_if(block->uses, [&](const PastUse& past) {
    if (!clash(past.use, use)) return knows(gpu().known_to_host, past.stream, past.number);
    // One piece of work may only write exactly what it reads.
    const bool is_same_work = past.stream == &stream && past.number == number;
    const bool is_same_range = past.use.start == use.start && past.use.bytes == use.bytes;
    if (is_same_work ? !is_same_range : !knows(stream.known, past.stream, past.number))
      misuse(fmt::format("a race: nothing orders {} after {} of the same memory", what, past.what));
    return use.writes && use.start <= past.use.start && end_of(past.use) <= end_of(use);
  });
  block->uses.push_back({use, &stream, number, what});
}

[[noreturn]] void run_streams() {
  auto lock = lock_gpu();
  for (int failures = 0;;) {
    std::vector<Stream*> busy;
    for (Stream& stream : gpu().streams) {
      if (!stream.tasks.empty()) busy.push_back(&stream);
    }
    if (busy.empty()) {
      gpu().has_work.wait(lock);
      continue;
    }
    Stream& stream = *busy[gpu().random() % busy.size()];
    const bool has_ended = stream.tasks.front()();
    if (has_ended) {
      stream.tasks.pop_front();
      ++stream.done;
    }
    failures = has_ended ? 0 : failures + 1;
    if (failures < 2 * std::ssize(busy) && !one_time_in(16)) continue;
    const auto pause = static_cast<useconds_t>(gpu().random() % 300 + std::min(failures, 2000));
    lock.unlock();
    usleep(pause);
    lock.lock();
  }
}

bool is_reached(const Mark& mark) {
  return mark.stream == nullptr || mark.stream->done >= mark.after.at(mark.stream);
}

}  // namespace

void misuse(const std::string& what) {
  std::fprintf(stderr, "mock: misuse: %s\n", what.c_str());
  _exit(70);
}

std::unique_lock<std::recursive_mutex> lock_gpu() {
  [[maybe_unused]] static const int registered = std::atexit([] { gpu().has_unloaded = true; });
  return std::unique_lock(gpu().mutex);
}

bool has_unloaded() { return gpu().has_unloaded; }

bool is_dry() {
  static const bool dry = number("MOCK_DRY", 0, 0) != 0;
  return dry;
}

bool one_time_in(int times) {
  const auto lock = lock_gpu();
  return gpu().random() % times == 0;
}

long& counter(const std::string& name) { return gpu().counters[name]; }

void* allocate(std::size_t bytes, std::optional<int> device) {
  const auto lock = lock_gpu();
  void* const start = mmap(nullptr, bytes, device ? PROT_NONE : PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) misuse("an allocation of " + std::to_string(bytes) + " bytes");
  gpu().blocks[start] = {{static_cast<std::byte*>(start), bytes, device}};
  // Past this much, tests take memory only to see whether they get it.
  poison(start, std::min<std::size_t>(bytes, std::size_t{8} << 20U));
  return start;
}

void release(void* start) {
  const auto lock = lock_gpu();
  const auto entry = gpu().blocks.extract(start);
  if (entry.empty()) misuse("freeing memory that is not the device's");
  munmap(start, entry.mapped().allocation.bytes);
}

std::optional<Allocation> allocation_at(const void* pointer) {
  const auto lock = lock_gpu();
  const Block* const block = block_at(pointer);
  return block != nullptr ? std::optional(block->allocation) : std::nullopt;
}

std::size_t allocated_bytes(int device) {
  const auto lock = lock_gpu();
  std::size_t bytes = 0;
  for (const auto& [start, block] : gpu().blocks)
    bytes += block.allocation.device == device ? block.allocation.bytes : 0;
  return bytes;
}

void poison(void* start, std::size_t bytes) {
  if (is_dry()) return;
  const Window window(start);
  std::memset(start, 0x7B, bytes);
}

Window::Window(const void* start) : allocation_(allocation_at(start)) {
  if (allocation_ && allocation_->device)
    mprotect(allocation_->start, allocation_->bytes, PROT_READ | PROT_WRITE);
}

Window::~Window() {
  if (allocation_ && allocation_->device)
    mprotect(allocation_->start, allocation_->bytes, PROT_NONE);
}

Stream& stream_of(void* handle) {
  // The legacy and the per-thread stream are 1 and 2.
  return reinterpret_cast<std::uintptr_t>(handle) <= 2 ? gpu().streams.front()
                                                       : *static_cast<Stream*>(handle);
}

void* make_stream() {
  const auto lock = lock_gpu();
  return &gpu().streams.emplace_back();
}

void enqueue(Stream& stream, const char* what, const std::vector<Use>& uses, Task task) {
  const auto lock = lock_gpu();
  learn(stream.known, gpu().known_to_host);
  ++stream.known[&stream];
  for (const Use& use : uses) {
    if (use.bytes > 0) note_use(stream, what, use);
  }
  stream.tasks.push_back(std::move(task));
  if (!std::exchange(gpu().is_running, true)) std::thread(run_streams).detach();
  gpu().has_work.notify_one();
}

Mark end_of(Stream& stream) {
  const auto lock = lock_gpu();
  stream.known.try_emplace(&stream, 0);
  return {&stream, stream.known};
}

void make_wait(Stream& stream, const Mark& mark) {
  const auto lock = lock_gpu();
  learn(stream.known, mark.after);
  enqueue(stream, "a wait", {}, [mark] { return is_reached(mark); });
}

bool query(const Mark& mark) {
  const auto lock = lock_gpu();
  if (mark.stream == nullptr || knows(gpu().known_to_host, mark.stream, mark.after.at(mark.stream)))
    return true;
  if (!is_reached(mark) || one_time_in(3)) return false;
  learn(gpu().known_to_host, mark.after);
  return true;
}

void wait_for(const Mark& mark) {
  {
    const auto lock = lock_gpu();
    ++counter("waits");
  }
  while (!query(mark)) usleep(50);
}

void wait_for_all() {
  std::vector<Mark> ends;
  {
    const auto lock = lock_gpu();
    for (Stream& stream : gpu().streams) ends.push_back(end_of(stream));
  }
  std::ranges::for_each(ends, wait_for);
}

}  // namespace distinit::mock

extern "C" int mockHoldTransfers(int holds) {
  const auto lock = distinit::mock::lock_gpu();
  distinit::mock::counter("holds transfers") = holds;
  return 0;
}

extern "C" int mockCount(const char* name) {
  const auto lock = distinit::mock::lock_gpu();
  return static_cast<int>(distinit::mock::counter(name));
}
