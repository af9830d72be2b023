#include "audit/trace_writer.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <limits>
#include <span>
#include <tuple>
#include <utility>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Renames an earlier trace to the first free one of trace.jsonl.1, trace.jsonl.2 and so on.
std::error_code set_earlier_trace_aside(const std::filesystem::path& path) {
  std::error_code error;
  if (!is_regular_file(path, error) || file_size(path, error) == 0) return {};
  std::string aside;
  for (int number = 1; aside.empty() || std::filesystem::exists(aside, error); ++number) {
    aside = fmt::format("{}.{}", path.string(), number);
  }
  std::filesystem::rename(path, aside, error);
  return error;
}

std::string_view take_until(std::string_view& text, char end) {
  const std::string_view word = text.substr(0, text.find(end));
  text.remove_prefix(word.size() + 1);
  return word;
}

}  // namespace

std::string packed_note(const Record& record) {
  return fmt::format("{} {} {}\n", record.step, record.leaf, json_members(record));
}

TraceWriter::TraceWriter(const std::filesystem::path& folder) : path_(folder / trace_file_name) {
  std::error_code error;
  create_directories(folder, error);
  if (!error) error = set_earlier_trace_aside(path_);
  if (error) fail_to_write(error.value());
  file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file_ < 0) fail_to_write(errno);
}

TraceWriter::~TraceWriter() {
  if (file_ >= 0) close(file_);
}

void TraceWriter::add_line(std::string_view line) { unwritten_.append(line).push_back('\n'); }

void TraceWriter::take_notes(std::string_view packed) {
  while (!packed.empty()) {
    Note& note = notes_.emplace_back();
    note.step = parse_number<std::int64_t>(take_until(packed, ' ')).value();
    note.leaf = parse_number<int>(take_until(packed, ' ')).value();
    note.arrival = arrivals_++;
    note.members = take_until(packed, '\n');
  }
}

void TraceWriter::add_notes_up_to(std::int64_t step) {
  using Steps = std::numeric_limits<std::int64_t>;
  // A falling step starts another pass, so what was held for later steps belongs to the last one.
  if (step_ && step < *step_) add_notes_between(*step_, Steps::max());
  add_notes_between(Steps::min(), step);
}

void TraceWriter::add_notes_between(std::int64_t first_step, std::int64_t last_step) {
  const auto place = [](const Note& note) { return std::pair(note.step, note.leaf); };
  std::ranges::sort(notes_, {},
                    [&](const Note& note) { return std::pair(place(note), note.arrival); });
  const auto first = std::ranges::lower_bound(notes_, first_step, {}, &Note::step);
  const auto later = std::ranges::upper_bound(notes_, last_step, {}, &Note::step);
  const std::span due(first, later);
  for (std::size_t i = 1; i < due.size(); ++i) {
    if (place(due[i]) == place(due[i - 1])) due[i].turn = due[i - 1].turn + 1;
  }
  std::ranges::sort(due, {},
                    [](const Note& note) { return std::tuple(note.step, note.turn, note.leaf); });

  // The leaves' first notes share a call number, as do their second ones.
  for (std::size_t i = 0; i < due.size(); ++i) {
    move_to(due[i].step);
    if (i == 0 || due[i].step != due[i - 1].step || due[i].turn != due[i - 1].turn) ++next_call_;
    add_record(next_call_ - 1, due[i].members);
  }
  notes_.erase(first, later);
}

void TraceWriter::add_replicated(const Record& record) {
  move_to(record.step);
  add_record(next_call_++, json_members(record));
}

void TraceWriter::flush() {
  for (std::string_view rest = unwritten_; !rest.empty();) {
    const ssize_t written = write(file_, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) fail_to_write(errno);
    if (written > 0) rest.remove_prefix(static_cast<std::size_t>(written));
  }
  unwritten_.clear();
}

void TraceWriter::finish(bool is_whole) {
  add_notes_up_to(std::numeric_limits<std::int64_t>::max());
  if (is_whole) add_line(fmt::format(R"({{"type":"end","records":{}}})", records_));
  flush();
  // A network file system may report a full disk only now.
  if (close(std::exchange(file_, -1)) != 0) fail_to_write(errno);
}

void TraceWriter::move_to(std::int64_t step) {
  if (std::exchange(step_, step) != step) next_call_ = 0;
}

void TraceWriter::add_record(std::int64_t call, std::string_view members) {
  fmt::format_to(std::back_inserter(unwritten_),
                 "{{\"type\":\"tensor\",\"step\":{},\"call\":{},{}}}\n", *step_, call, members);
  ++records_;
}

void TraceWriter::fail_to_write(int error) const {
  fail(ErrorKind::system,
       "cannot write the trace {}: {}. Set `trace` to a writable folder with room",
       in_quotes(path_.string()), system_message(error));
}

}  // namespace distinit::detail
