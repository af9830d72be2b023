#include "audit/record_queue.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <utility>

#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The header that precedes each text in the file.
struct SpilledHeader {
  decltype(RecordQueue::Item::key) key;
  std::uint64_t length;
};

constexpr auto key_of_entry = [](const auto& entry) -> const auto& { return entry.item.key; };

std::size_t footprint_of(const RecordQueue::Item& item) { return sizeof item + item.text.size(); }

}  // namespace

RecordQueue::RecordQueue(std::filesystem::path folder, std::size_t max_bytes)
    : folder_(std::move(folder)), max_bytes_(max_bytes) {}

RecordQueue::~RecordQueue() {
  if (file_ >= 0) close(file_);
}

void RecordQueue::push(Item item) {
  if (bytes_ > max_bytes_) spill();
  bytes_ += footprint_of(item);
  insert({.item = std::move(item)});
}

RecordQueue::Item RecordQueue::pop() {
  std::ranges::pop_heap(heap_, std::greater(), key_of_entry);
  Entry entry = std::move(heap_.back());
  heap_.pop_back();
  if (entry.run == no_run) {
    bytes_ -= footprint_of(entry.item);
  } else {
    read_next_of(entry.run);
  }
  if (heap_.empty() && file_ >= 0) {
    close(std::exchange(file_, -1));
    runs_.clear();
  }
  return std::move(entry.item);
}

void RecordQueue::insert(Entry entry) {
  heap_.push_back(std::move(entry));
  std::ranges::push_heap(heap_, std::greater(), key_of_entry);
}

void RecordQueue::spill() {
  // A sorted array is still a heap.
  std::ranges::sort(heap_, {}, key_of_entry);
  std::string bytes;
  bytes.reserve(bytes_);
  for (const auto& [item, run] : heap_) {
    if (run != no_run) continue;
    const SpilledHeader header{item.key, item.text.size()};
    bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(item.text);
  }
  if (file_ < 0) open_file();
  const std::uint64_t start = runs_.empty() ? 0 : runs_.back().end;
  if (lseek(file_, static_cast<off_t>(start), SEEK_SET) < 0) fail_on_file(errno);
  if (const std::error_code error = write_all(file_, bytes)) fail_on_file(error.value());

  std::erase_if(heap_, [](const Entry& entry) { return entry.run == no_run; });
  bytes_ = 0;
  runs_.push_back({.next = start, .end = start + bytes.size()});
  read_next_of(runs_.size() - 1);
}

void RecordQueue::open_file() {
  if (access(folder_.c_str(), W_OK) != 0) {
    std::error_code error;
    folder_ = std::filesystem::temp_directory_path(error);
    if (error) folder_ = "/tmp";
  }
  std::string name = folder_ / ".distinit-records-XXXXXX";
  file_ = mkostemp(name.data(), O_CLOEXEC);
  if (file_ < 0) fail_on_file(errno);
  unlink(name.c_str());
}

void RecordQueue::read_next_of(std::size_t run) {
  Run& source = runs_[run];
  if (source.next == source.end && source.consumed == source.read_ahead.size()) return;
  SpilledHeader header{};
  read_from(source, &header, sizeof header);
  Item item{.key = header.key, .text = std::string(header.length, '\0')};
  read_from(source, item.text.data(), item.text.size());
  insert({.item = std::move(item), .run = run});
}

void RecordQueue::read_from(Run& run, void* destination, std::size_t bytes) const {
  constexpr std::uint64_t read_ahead_bytes = 4096;
  for (auto* place = static_cast<char*>(destination); bytes > 0;) {
    if (run.consumed == run.read_ahead.size()) {
      run.read_ahead.resize(std::min(read_ahead_bytes, run.end - run.next));
      const ssize_t count =
          pread(file_, run.read_ahead.data(), run.read_ahead.size(), static_cast<off_t>(run.next));
      if (count != std::ssize(run.read_ahead)) fail_on_file(count < 0 ? errno : EIO);
      run.next += run.read_ahead.size();
      run.consumed = 0;
    }
    const std::size_t count = run.read_ahead.copy(place, bytes, run.consumed);
    run.consumed += count;
    place += count;
    bytes -= count;
  }
}

void RecordQueue::fail_on_file(int error) const {
  fail(ErrorKind::system,
       "cannot keep the trace's waiting records in a file in {}: {}. {}, or call "
       "Audit::replicated now and then, which writes them out",
       in_quotes(folder_.string()), system_message(error),
       error == EFBIG ? "Raise ulimit -f" : "Make room there");
}

}  // namespace distinit::detail
