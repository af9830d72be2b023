#include "trace/reader.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <utility>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {

using detail::fail_input;
using detail::in_quotes;

namespace {

std::int64_t step_after(std::int64_t step) { return std::min(step, INT64_MAX - 1) + 1; }

}  // namespace

TraceReader::TraceReader(std::unique_ptr<std::istream> input, std::string name)
    : input_(std::move(input)), name_(std::move(name)) {
  read_header();
  advance();
}

std::filesystem::path TraceReader::file_at(const std::filesystem::path& path) {
  std::error_code error;
  return is_directory(path, error) ? path / detail::trace_file_name : path;
}

TraceReader TraceReader::open(const std::filesystem::path& path) {
  const std::string file = file_at(path);
  auto input = std::make_unique<std::ifstream>(file, std::ios::binary);
  if (!*input) {
    fail_input(
        "cannot read the trace {}: {}. A run writes one if `trace` is set and it has an Audit",
        in_quotes(file), detail::system_message(errno));
  }
  return {std::move(input), file};
}

void TraceReader::advance() {
  while (const auto text = next_line()) {
    if (summary_.finished) {
      // `check --torch` appends an origin to a finished trace.
      TraceLine line = parse_trace_line(*text);
      if (!summary_.header.is_from_tracer || !std::holds_alternative<Origin>(line))
        fail_damaged("it follows the last line of the trace");
      summary_.origin = std::get<Origin>(std::move(line));
    } else if (parse_tensor_line_as_written(*text, line_) || take(parse_trace_line(*text))) {
      text_start_ = static_cast<std::size_t>(text->data() - buffer_.data());
      text_size_ = text->size();
      take_record();
      return;
    }
  }
  at_end_ = true;
}

void TraceReader::count_steps_like(const TraceReader& other) {
  // The adapters begin each step with this record.
  const bool is_from_adapter = !at_end_ && record().name == "batch/digest";
  if (!is_from_adapter || summary_.header.adapters_count_from != 0 ||
      other.summary_.header.adapters_count_from != 1) {
    return;
  }
  adds_one_to_steps_ = true;
  summary_.last_step = position_.step = line_.record.step = step_after(line_.record.step);
}

void TraceReader::skip_to(std::int64_t step) {
  for (; !at_end_ && position_.step < step; advance()) {
    summary_.skipped_records = summary_.records;
    summary_.skipped_steps = summary_.steps;
  }
}

bool TraceReader::read_more() {
  constexpr std::size_t least_read_bytes = std::size_t{64} << 10U;
  buffer_.erase(0, std::exchange(consumed_, 0));
  const std::size_t kept = buffer_.size();
  if (kept > max_line_bytes) {
    ++line_number_;
    fail_damaged(fmt::format("it is longer than {} MiB", max_line_bytes >> 20U));
  }
  buffer_.resize(std::min(kept + std::max(kept, least_read_bytes), max_line_bytes + 1));
  input_->read(&buffer_[kept], static_cast<std::streamsize>(buffer_.size() - kept));
  if (input_->bad()) {
    fail_input("cannot read the trace {}: {}", in_quotes(name_), detail::system_message(errno));
  }
  buffer_.resize(kept + static_cast<std::size_t>(input_->gcount()));
  return buffer_.size() > kept;
}

std::optional<std::string_view> TraceReader::next_line() {
  for (;;) {
    std::size_t end = buffer_.find('\n', consumed_);
    line_is_cut_ = end == std::string::npos;
    if (line_is_cut_) {
      if (read_more()) continue;
      if (buffer_.empty()) return std::nullopt;
      end = buffer_.size();
    }
    const auto line = std::string_view(buffer_).substr(consumed_, end - consumed_);
    consumed_ = std::min(end + 1, buffer_.size());
    ++line_number_;
    if (const auto text = detail::trimmed(line); !text.empty()) return text;
  }
}

void TraceReader::read_header() {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  read_more();
  if (buffer_.starts_with(byte_order_mark)) consumed_ = byte_order_mark.size();
  if (buffer_.starts_with("\xFF\xFE") || buffer_.starts_with("\xFE\xFF")) {
    fail_input("the trace {} was saved as UTF-16; save it as UTF-8", in_quotes(name_));
  }
  if (buffer_.starts_with("\x1F\x8B")) {
    fail_input("the trace {} is compressed; unpack it, or pass <(zcat FILE)", in_quotes(name_));
  }
  const auto text = next_line();
  if (!text) return;

  TraceLine line = parse_trace_line(*text);
  if (const auto* bad = std::get_if<BadLine>(&line)) {
    fail_input("{} is not a trace, or is damaged: line {} should be its header, but {}",
               in_quotes(name_), line_number_, bad->reason);
  }
  if (!std::holds_alternative<TraceHeader>(line)) fail_damaged("the header is missing before it");
  summary_.header = std::get<TraceHeader>(std::move(line));
  if (summary_.header.format > newest_trace_format) {
    fail_input("the trace {} has format {}, and this distinit reads up to {}; use a newer release",
               in_quotes(name_), summary_.header.format, newest_trace_format);
  }
}

bool TraceReader::take(TraceLine line) {
  if (auto* tensor = std::get_if<TensorLine>(&line)) {
    line_ = std::move(*tensor);
    return true;
  }
  if (auto* divergence = std::get_if<Divergence>(&line)) {
    if (!summary_.divergence) summary_.divergence = std::move(*divergence);
  } else if (const auto* end = std::get_if<EndLine>(&line)) {
    if (end->records != summary_.records) {
      fail_damaged(fmt::format("it counts {}, but the trace has {}",
                               detail::counted(end->records, "record"), summary_.records));
    }
    summary_.finished = true;
  } else if (const auto* bad = std::get_if<BadLine>(&line)) {
    // A killed run may leave half a line.
    if (!line_is_cut_) fail_damaged(bad->reason);
  } else {
    fail_damaged(std::holds_alternative<Origin>(line) ? "an origin must follow the end line"
                                                      : "it is a second header");
  }
  return false;
}

void TraceReader::take_record() {
  Record& record = line_.record;
  if (adds_one_to_steps_) record.step = step_after(record.step);
  const TraceHeader& header = summary_.header;
  if (line_.tracer.has_value() != header.is_from_tracer)
    fail_damaged("it mixes the records of an audit with those of check --torch");
  if (header.is_from_tracer && (record.rank < 0 || record.rank >= header.ranks))
    fail_damaged("its \"rank\" has a wrong value");
  const bool is_first = !std::exchange(has_begun_, true);
  const Position next{.pass = position_.pass + (!is_first && record.step < position_.step ? 1 : 0),
                      .step = record.step,
                      .call = line_.call,
                      .leaf = record.leaf};
  if (!is_first && next <= position_) fail_damaged("it is repeated or out of order");
  // The tracer also records the batches that are loaded after the last step.
  const bool counts_as_step = header.is_from_tracer ? line_.ends_step() && record.rank == 0
                                                    : is_first || next.step != position_.step;
  if (counts_as_step) ++summary_.steps;
  if (!line_.ends_step()) ++summary_.records;
  position_ = next;
  summary_.last_step = record.step;
  if (record.statistics.non_finite > 0 && !summary_.first_non_finite) {
    summary_.first_non_finite = record;
  }
}

void TraceReader::fail_damaged(std::string_view reason) const {
  fail_input("the trace {} is damaged at line {}: {}. Copy or record it again", in_quotes(name_),
             line_number_, reason);
}

}  // namespace distinit::cli
