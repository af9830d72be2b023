#include "audit/trace_writer.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <distinit/log.hpp>
#include <iterator>
#include <limits>
#include <utility>

#include "support/fail.hpp"
#include "support/safe_files.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr std::size_t max_unwritten_bytes = std::size_t{1} << 20U;

/// Whether the user has redirected the trace: to a pipe, a device, or through a link to an empty
/// file.
bool leads_elsewhere(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status unfollowed = symlink_status(path, error);
  if (!exists(unfollowed) || is_regular_file(unfollowed)) return false;
  return !is_regular_file(path, error) || file_size(path, error) == 0;
}

std::string_view take_until(std::string_view& text, char end) {
  const std::string_view word = text.substr(0, text.find(end));
  text.remove_prefix(word.size() + 1);
  return word;
}

}  // namespace

std::string packed_record(const Record& record) {
  return fmt::format("{} {} {}\n", record.step, record.leaf, json_members(record));
}

TraceWriter::TraceWriter(const std::filesystem::path& folder)
    : path_(absolute(folder) / trace_file_name),
      waiting_(path_.parent_path()),
      due_(path_.parent_path()),
      held_back_(path_.parent_path()) {
  std::error_code error;
  create_directories(folder, error);
  if (error) fail_to_write(error.value());
  open_new_file();
}

TraceWriter::~TraceWriter() {
  if (file_ >= 0) close(file_);
}

void TraceWriter::add_line(std::string_view line) { unwritten_.append(line).push_back('\n'); }

void TraceWriter::queue_leaf_records(std::string_view packed, std::int64_t source) {
  while (!packed.empty()) {
    const std::int64_t step = parse_number<std::int64_t>(take_until(packed, ' ')).value();
    const int leaf = parse_number<int>(take_until(packed, ' ')).value();
    waiting_.push({{step, leaf, source, arrivals_++}, std::string(take_until(packed, '\n'))});
  }
}

void TraceWriter::add_leaf_records_up_to(std::int64_t step) {
  using Steps = std::numeric_limits<std::int64_t>;
  // A falling step number starts another pass, as in a program that counts anew in each epoch. The
  // records that wait for later steps then belong to the previous pass.
  if (step_ && step < *step_) add_leaf_records_between(*step_, Steps::max());
  add_leaf_records_between(Steps::min(), step);
}

void TraceWriter::add_leaf_records_between(std::int64_t first_step, std::int64_t last_step) {
  // `turn` is the index of a record among those of its leaf in this step.
  std::pair<std::int64_t, std::int64_t> last(0, Record::everywhere);
  std::int64_t turn = 0;
  while (!waiting_.empty() && waiting_.top().key[0] <= last_step) {
    RecordQueue::Item item = waiting_.pop();
    const std::pair step_and_leaf(item.key[0], item.key[1]);
    if (step_and_leaf.first < first_step) {
      held_back_.push(std::move(item));
      continue;
    }
    turn = std::exchange(last, step_and_leaf) == step_and_leaf ? turn + 1 : 0;
    due_.push({{step_and_leaf.first, turn, step_and_leaf.second}, std::move(item.text)});
  }
  while (!held_back_.empty()) waiting_.push(held_back_.pop());

  // The leaves' first records share a call number, as do their second ones.
  constexpr std::int64_t no_turn = -1;
  for (last = {0, no_turn}; !due_.empty();) {
    const RecordQueue::Item item = due_.pop();
    const std::pair step_and_turn(item.key[0], item.key[1]);
    move_to(step_and_turn.first);
    if (std::exchange(last, step_and_turn) != step_and_turn) ++next_call_;
    add_record(next_call_ - 1, item.text);
    if (unwritten_.size() > max_unwritten_bytes) flush();
  }
}

void TraceWriter::add_replicated(const Record& record) {
  move_to(record.step);
  add_record(next_call_++, json_members(record));
}

void TraceWriter::flush() {
  if (const std::error_code error = write_all(file_, unwritten_)) fail_to_write(error.value());
  unwritten_.clear();
}

void TraceWriter::finish(bool is_whole) {
  add_leaf_records_up_to(std::numeric_limits<std::int64_t>::max());
  if (is_whole) add_line(fmt::format(R"({{"type":"end","records":{}}})", records_));
  flush();
  check_place();
  // A network file system may report a full disk only now.
  if (close(std::exchange(file_, -1)) != 0) fail_to_write(errno);
}

void TraceWriter::open_new_file() {
  if (leads_elsewhere(path_)) {
    file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  } else {
    // Another job may be doing the same just now.
    do {
      if (const std::error_code error = set_aside(path_)) fail_to_write(error.value());
      file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (file_ < 0 && errno == EEXIST);
  }
  if (file_ < 0) fail_to_write(errno);
}

void TraceWriter::check_place() const {
  // A pipe or a device has no place to lose.
  if (struct stat status{}; fstat(file_, &status) == 0 && !S_ISREG(status.st_mode)) return;
  if (is_file_at(file_, path_)) return;
  std::error_code error;
  const std::filesystem::path now =
      std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", file_), error);
  // The program has renamed the folder, and the trace is whole.
  if (is_file_at(file_, now) && now.filename() == path_.filename()) return;
  if (!is_file_at(file_, now)) {
    fail(ErrorKind::system,
         "the trace {} was removed or renamed while this job ran; set `trace` to a folder that "
         "nothing else clears or uses",
         in_quotes(path_.string()));
  }
  log(LogLevel::warn,
      fmt::format("the trace of this job was renamed to {} while it ran, as happens when another "
                  "job starts with the same folder; give each job its own `trace`",
                  in_quotes(now.string())));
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
  fail(ErrorKind::system, "cannot write the trace {}: {}. {}", in_quotes(path_.string()),
       system_message(error),
       error == EFBIG ? "Raise ulimit -f, or audit less"
                      : "Set `trace` to a writable folder with room");
}

}  // namespace distinit::detail
