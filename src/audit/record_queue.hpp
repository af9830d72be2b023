#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace distinit::detail {

/// A priority queue of texts, lowest key first, in which records wait to be written to the trace.
/// What exceeds `max_bytes` goes to an unnamed file, in sorted runs that are merged as they are
/// read (an external merge sort).
class RecordQueue {
 public:
  struct Item {
    /// Compared from left to right. Each user of the queue chooses what the numbers mean.
    std::array<std::int64_t, 4> key{};
    std::string text{};
  };

  /// The file is made in `folder` or, if this host cannot write there, in the temporary folder.
  explicit RecordQueue(std::filesystem::path folder, std::size_t max_bytes = std::size_t{4} << 20U);
  RecordQueue(const RecordQueue&) = delete;
  RecordQueue& operator=(const RecordQueue&) = delete;
  ~RecordQueue();

  [[nodiscard]] bool empty() const { return heap_.empty(); }
  [[nodiscard]] const Item& top() const { return heap_.front().item; }

  /// Throws if the file cannot be written, and then leaves the queue as it was.
  void push(Item item);
  Item pop();

 private:
  /// A sorted part of the file. Its lowest item is on the heap. The others are in `read_ahead`, or
  /// in the file between the offsets `next` and `end`.
  struct Run {
    std::uint64_t next = 0;
    std::uint64_t end = 0;
    std::string read_ahead{};
    std::size_t consumed = 0;
  };

  static constexpr std::size_t no_run = SIZE_MAX;

  struct Entry {
    Item item;
    std::size_t run = no_run;
  };

  void insert(Entry entry);
  void spill();
  void open_file();
  void read_next_of(std::size_t run);
  void read_from(Run& run, void* destination, std::size_t bytes) const;
  [[noreturn]] void fail_on_file(int error) const;

  std::filesystem::path folder_;
  std::size_t max_bytes_;
  /// The size of the entries that have not been spilled.
  std::size_t bytes_ = 0;
  std::vector<Entry> heap_;
  std::vector<Run> runs_;
  int file_ = -1;
};

}  // namespace distinit::detail
