// Writing and reading traces.

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "made_up_traces.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

TEST_CASE("format 1 is written and read as ever") {
  const std::string pinned = fmt::format("{}\n{}", format_1_header, format_1_records);
  CHECK(plain_trace(1) == pinned);
  CHECK(reader_of(pinned).record() == record_at(0, "loss", 3));
  CHECK(reader_of(pinned).summary().header.settings.at("threads.intra_op") == "1");
}

TEST_CASE("records are ordered by step, call and leaf, whoever wrote them") {
  const std::string text = trace_text(
      {record_at(0, "in", 1), record_at(0, "loss", 1), record_at(1, "in", 0), record_at(0, "in", 0),
       record_at(0, "loss", 0), record_at(0, "w"), record_at(0, "after", 0), record_at(1, "w"),
       record_at(0, "epoch"), record_at(0, "last", 2)});
  std::string order;
  for (auto trace = reader_of(text); !trace.at_end(); trace.advance()) {
    const cli::Position& at = trace.position();
    order +=
        fmt::format("{}.{}.{}:{}/{} ", at.pass, at.step, at.call, trace.record().name, at.leaf);
  }
  CHECK(order ==
        "0.0.0:in/0 0.0.0:in/1 0.0.1:loss/0 0.0.1:loss/1 0.0.2:w/-1 0.0.3:after/0 0.1.0:in/0 "
        "0.1.1:w/-1 1.0.0:epoch/-1 1.0.1:last/2 ");
}

TEST_CASE("a queue of records keeps its order when it spills to a file") {
  const ScratchFolder folder;
  check_property([&](const std::vector<std::pair<std::int8_t, std::string>>& notes) {
    detail::RecordQueue queue(folder.path(), /*max_bytes=*/300);
    std::map<std::array<std::int64_t, 4>, std::string> expected;
    const auto pop = [&] {
      const detail::RecordQueue::Item note = queue.pop();
      const auto lowest = expected.extract(expected.begin());
      RC_ASSERT(note.key == lowest.key() && note.text == lowest.mapped());
    };
    std::int64_t arrival = 0;
    for (const auto& [step, text] : notes) {
      // Some are longer than a block of the file.
      const detail::RecordQueue::Item note{{step, arrival++},
                                           step % 7 == 0 ? text + std::string(5000, 'x') : text};
      expected[note.key] = note.text;
      queue.push(note);
      if (step % 4 == 0) pop();
    }
    while (!expected.empty()) pop();
    RC_ASSERT(queue.empty());
  });
}

TEST_CASE("a trace reads alike with a BOM, CRLF, blank lines or other spacing") {
  const std::string text = plain_trace(3);
  for (const std::string& saved :
       {"\xEF\xBB\xBF" + with_replaced(text, "\n", "\r\n"),
        "\n" + with_replaced(text, "\n", " \n\n"), with_replaced(text, "\":", "\": "),
        text.substr(0, text.size() - 1)}) {
    report_in(diff_texts(text, saved), 0, "identical");
  }
}

TEST_CASE("a trace that is cut anywhere after its header gives its whole lines") {
  const std::string text = plain_trace(2);
  for (std::size_t size = format_1_header.size() + 1; size < text.size() - 1; ++size) {
    auto trace = reader_of(text.substr(0, size));
    while (!trace.at_end()) trace.advance();
    const auto whole_lines =
        static_cast<std::uint64_t>(std::ranges::count(text.substr(0, size + 1), '\n'));
    REQUIRE((trace.summary().records == whole_lines - 1 && !trace.summary().finished));
  }
}

TEST_CASE("an empty, damaged or newer trace is refused, even compared with itself") {
  const std::string text = plain_trace(2);
  const std::string line = text.substr(text.find('\n') + 1, format_1_records.find('\n') + 1);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {trace_text({}), "is empty"},
      {"step,loss\n1,2\n", "is not a trace"},
      {line, "header is missing"},
      {R"({"type":"header","format":3})", "has format 3"},
      {with_replaced(text, line, ""), "counts 4 records, but the trace has 3"},
      {with_replaced(text, line, line + line), "line 3: it is repeated"},
      {with_replaced(text, line, line.substr(0, 50) + "\n"), "line 2: it is not a JSON object"},
      {with_replaced(text, R"("step":1)", R"("step":1.5)"), R"("step" has a wrong value)"},
      {with_replaced(text, "float32", "float33"), R"("dtype" is unknown)"},
      {text + text, "follows the last line"},
      {with_replaced(text, line, std::string(100'000, '[') + "\n"), "nests deeper than 16"},
      {std::string(cli::TraceReader::max_line_bytes + 1, 'x'), "longer than 16 MiB"},
  };
  for (const auto& [bad, message] : cases) {
    const Outcome outcome = diff_texts(bad, bad);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, contains(message));
  }
}

TEST_CASE("the quick parser agrees with the general one, on damaged lines too") {
  check_property([] {
    const Record record = record_at<double>(
        pick(-5, 500), *rc::gen::container<std::string>(rc::gen::inRange(' ', '~')), pick(-1, 3),
        *rc::gen::arbitrary<std::vector<double>>());
    std::string text = fmt::format(R"({{"type":"tensor","step":{},"call":4,{}}})", record.step,
                                   json_members(record));
    RC_ASSERT(std::get<cli::TensorLine>(cli::parse_trace_line(text)).record == record);
    for (int damage = 0; damage < 3; ++damage) {
      const cli::TraceLine general = cli::parse_trace_line(text);
      // It lets pass numbers such as 01, which JSON forbids and which mean what they seem to.
      if (cli::TensorLine quick;
          cli::parse_tensor_line_as_written(text, quick) && general.index() != 0) {
        RC_ASSERT(std::get<cli::TensorLine>(general) == quick);
      }
      text[pick<std::size_t>(0, text.size())] = *rc::gen::elementOf(std::string("019-.e\",:]x"));
    }
  });
}

}  // namespace
}  // namespace distinit::test
