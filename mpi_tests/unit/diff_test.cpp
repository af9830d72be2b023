#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "audit/trace_writer.hpp"
#include "report/escape.hpp"
#include "trace/causes.hpp"
#include "support/checking.hpp"
#include "support/property.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

using cli::Severity;
using detail::Record;

// A trace as format 1 was first written. Every later release must read it.
constexpr std::string_view format_1_header =
    R"({"type":"header","format":1,"seed":"42","ranks":3,"layout":"2+1","hosts":["a","b"],)"
    R"("options":{"deterministic":"on","trace":"x"},"groups":[{"ranks":"0-2","threads":{"intra_op":1},)"
    R"("hardware":{"cpu":"EPYC"},"libraries":{"MPI":"4"},"variables":{"OMP_NUM_THREADS":"1"}}]})";
constexpr std::string_view format_1_records =
    R"({"type":"tensor","step":0,"call":0,"leaf":3,"rank":1,"name":"loss","dtype":"float32","shape":[2],"fingerprint":"4533ce61c4655ba3c3e077b25dd1d769","min":1,"max":2,"mean":1.5,"mean_abs":1.5,"weighted":-0.06888370707594033}
{"type":"tensor","step":0,"call":1,"name":"w","dtype":"float32","shape":[2],"fingerprint":"4533ce61c4655ba3c3e077b25dd1d769","min":1,"max":2,"mean":1.5,"mean_abs":1.5,"weighted":-0.06888370707594033}
{"type":"end","records":2}
)";

template <class T = float>
Record record_at(std::int64_t step, const std::string& name, int leaf = Record::everywhere,
                 const std::vector<T>& values = {1, 2}) {
  return {.step = step,
          .leaf = leaf,
          .rank = leaf == Record::everywhere ? leaf : 1,
          .name = name,
          .dtype = dtype_of<T>(),
          .shape = {std::ssize(values)},
          .fingerprint = fingerprint(values),
          .statistics = detail::statistics_of(dtype_of<T>(), std::as_bytes(std::span(values)))};
}

std::string trace_text(const std::vector<Record>& records) {
  const ScratchFolder folder;
  detail::TraceWriter writer(folder.path());
  writer.add_line(format_1_header);
  for (const Record& record : records) {
    if (record.leaf != Record::everywhere) {
      writer.take_notes(packed_record(record));
      continue;
    }
    writer.add_notes_up_to(record.step);
    writer.add_replicated(record);
  }
  writer.finish(/*is_whole=*/true);
  return read_file(folder.path("trace.jsonl"));
}

std::string plain_trace(int steps) {
  std::vector<Record> records;
  for (int step = 0; step < steps; ++step)
    records.insert(records.end(), {record_at(step, "loss", 3), record_at(step, "w")});
  return trace_text(records);
}

std::string with_replaced(std::string text, std::string_view old_part, std::string_view new_part) {
  for (auto at = text.find(old_part); at != std::string::npos;
       at = text.find(old_part, at + new_part.size())) {
    text.replace(at, old_part.size(), new_part);
  }
  return text;
}

cli::TraceReader reader_of(const std::string& text) {
  return {std::make_unique<std::istringstream>(text), "t"};
}

cli::Comparison compare_texts(const std::string& first, const std::string& second) {
  cli::TraceReader expected = reader_of(first);
  cli::TraceReader found = reader_of(second);
  return cli::compare_traces(expected, found);
}

Outcome diff_texts(const std::string& first, const std::string& second,
                   const Words& flags = {"--json"}) {
  const ScratchFolder folder;
  return run(Words{product_program("distinit"), "diff", folder.write("a", first),
                   folder.write("b", second)} +
             flags);
}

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

TEST_CASE("an epoch's last leaf records stay in its pass, and a report names the pass") {
  const auto epochs = [](float last_loss) {
    std::vector<Record> records;
    for (const float loss : {1.0F, last_loss}) {
      records.insert(records.end(), {record_at(0, "w"), record_at(5, "w"),
                                     record_at<float>(7, "loss", 0, {loss})});
    }
    return trace_text(records);
  };
  std::string order;
  for (auto trace = reader_of(epochs(1)); !trace.at_end(); trace.advance())
    order += fmt::format("{}.{} ", trace.position().pass, trace.position().step);
  CHECK(order == "0.0 0.5 0.7 1.0 1.5 1.7 ");
  const auto report = report_in(diff_texts(epochs(1), epochs(2)), 1, "differs");
  CHECK(report["first_difference"]["pass"] == 2);
  CHECK_THAT(report["summary"].get<std::string>(), contains("first at step 7 of pass 2"));
}

TEST_CASE("a resumed run is recognised, and compared from a later step") {
  const auto resumed = [](float last) {
    return trace_text({record_at(9, "w"), record_at(10, "loss", 3),
                       record_at<float>(10, "w", Record::everywhere, {1, last})});
  };
  const std::string whole = plain_trace(11);
  CHECK(report_in(diff_texts(whole, resumed(2)), 1, "differs")["causes"][0]["kind"] ==
        "starts_late");
  const Words flags{"--json", "--from-step", "010"};
  report_in(diff_texts(whole, resumed(2), flags), 0, "identical");
  CHECK(report_in(diff_texts(whole, resumed(3), flags), 1, "differs")["first_difference"]["step"] ==
        10);
  CHECK_THAT(diff_texts(whole, whole, {"--from-step", "11"}).err, contains("ends at step 10"));
}

TEST_CASE("an adapter's trace that counts from 0 can be compared with one that counts from 1") {
  const auto steps_from = [](int first, float last) {
    const std::string text =
        trace_text({record_at(first, "batch/digest", 0), record_at(first, "w"),
                    record_at<float>(first + 1, "w", Record::everywhere, {1, last})});
    return first == 0 ? text
                      : with_replaced(text, R"("hosts")", R"("adapters_count_from":1,"hosts")");
  };
  report_in(diff_texts(steps_from(0, 2), steps_from(1, 2)), 0, "identical");
  const auto step_of_difference = [](const std::string& first, const std::string& second) {
    return report_in(diff_texts(first, second), 1, "differs")["first_difference"]["step"]
        .get<int>();
  };
  CHECK(step_of_difference(steps_from(1, 2), steps_from(0, 3)) == 2);
  CHECK(step_of_difference(steps_from(0, 2), steps_from(0, 3)) == 1);
}

TEST_CASE("--from-step counts only what was compared") {
  const std::string whole = plain_trace(100);
  const auto report =
      report_in(diff_texts(whole, whole, {"--json", "--from-step", "99"}), 0, "identical");
  CHECK_THAT(report["summary"].get<std::string>(), contains("(1 step, 2 records)"));
  CHECK(report["runs"][1]["trace"].value("compared_steps", 0) == 1);
  CHECK(report["runs"][1]["trace"]["steps"] == 100);
}

TEST_CASE("each form of the report notes a hash seed that Python's traces share") {
  const auto trace = [](const std::string& program, const std::string& seed) {
    return with_replaced(
        with_replaced(plain_trace(1), R"("MPI":"4")", R"("program":")" + program + '"'),
        R"("OMP_NUM_THREADS":"1")", R"("PYTHONHASHSEED":")" + seed + '"');
  };
  const ScratchFolder folder;
  const std::string pinned = trace("python3.11", "0");
  const Outcome outcome =
      diff_texts(pinned, pinned, {"--html", folder.path("html"), "--junit", folder.path("xml")});
  for (const std::string& text :
       {outcome.out, read_file(folder.path("html")), read_file(folder.path("xml"))})
    CHECK_THAT(text, contains("PYTHONHASHSEED=0"));

  const auto notes = [](const std::string& first, const std::string& second) {
    return report_in(diff_texts(first, second), 0, "identical")["notes"];
  };
  CHECK(notes(pinned, pinned).at(0)["kind"] == "hash_seed");
  CHECK(notes(pinned, trace("python3.11", "1")).empty());
  CHECK(notes(trace("python3", "random"), trace("python3", "random")).empty());
  CHECK(notes(trace("solver", "0"), trace("solver", "0")).empty());
}

TEST_CASE("a trace that is compared with itself is noted as such") {
  const ScratchFolder folder;
  const std::string file = folder.write("trace.jsonl", plain_trace(1));
  CHECK_THAT(run({product_program("distinit"), "diff", folder.path(), file}).out,
             contains("compared with itself"));
}

TEST_CASE("a queue of notes keeps its order when it spills to a file") {
  const ScratchFolder folder;
  check_property([&](const std::vector<std::pair<std::int8_t, std::string>>& notes) {
    detail::RecordQueue queue(folder.path(), /*max_bytes=*/300);
    std::map<std::array<std::int64_t, 4>, std::string> expected;
    const auto pop = [&] {
      const detail::RecordQueue::Note note = queue.pop();
      const auto lowest = expected.extract(expected.begin());
      RC_ASSERT(note.key == lowest.key() && note.text == lowest.mapped());
    };
    std::int64_t arrival = 0;
    for (const auto& [step, text] : notes) {
      // Some are longer than a block of the file.
      const detail::RecordQueue::Note note{{step, arrival++},
                                           step % 7 == 0 ? text + std::string(5000, 'x') : text};
      expected[note.key] = note.text;
      queue.push(note);
      if (step % 4 == 0) pop();
    }
    while (!expected.empty()) pop();
    RC_ASSERT(queue.empty());
  });
}

TEST_CASE("an added audit call is named as the cause") {
  const auto report = report_in(diff_texts(trace_text({record_at(0, "w")}),
                                           trace_text({record_at(0, "lr"), record_at(0, "w")})),
                                1, "differs");
  CHECK_THAT(report["causes"][0]["text"].get<std::string>(),
             contains("the same tensors in the same order"));
}

TEST_CASE("a drift is distinguished from a gross error and from another tensor") {
  const Record usual = record_at(0, "w");
  CHECK(cli::severity_of(usual, usual) == Severity::same);
  CHECK(cli::severity_of(usual, record_at<float>(0, "w", -1, {1.0000001F, 2})) ==
        Severity::rounding);
  CHECK(cli::severity_of(usual, record_at<float>(0, "w", -1, {1.01F, 2})) == Severity::gross);
  CHECK(cli::severity_of(usual, record_at<float>(0, "w", -1, {2, 1})) == Severity::gross);
  CHECK(cli::severity_of(usual, record_at<double>(0, "w")) == Severity::unmatched);
  CHECK(cli::severity_of(usual, record_at(0, "v")) == Severity::unmatched);
  CHECK(cli::severity_of(record_at<int>(0, "n", -1, {1 << 30}),
                         record_at<int>(0, "n", -1, {(1 << 30) + 1})) == Severity::gross);
}

TEST_CASE("the spread and the map follow a difference, in bounded room") {
  std::vector<Record> records;
  for (int step = 0; step < 1000; ++step) {
    records.insert(records.end(),
                   {record_at(step, "w"), record_at(step, fmt::format("own{}", step))});
  }
  const std::string usual = trace_text(records);
  for (int step = 700; step < 710; ++step) records[2 * step + 1].fingerprint.low ^= 1U;
  const auto [first, spread, map] = compare_texts(usual, trace_text(records));
  CHECK(first.value().either().name == "own700");
  CHECK((spread.differing_records == 10 && spread.differing_steps == 10 && spread.steps == 1000));
  CHECK((spread.last_difference.step == 709 && !spread.last_step_differs));
  CHECK(map.columns().size() == 125);
  CHECK(map.columns()[map.first_column()].first_step == 696);
  CHECK(map.rows().size() == cli::StepMap::max_named_rows + 1);
  CHECK(map.rows()[map.first_row()].cells[map.first_column()] == Severity::rounding);
  CHECK((map.overflow().differs() && !map.rows()[0].differs()));
}

TEST_CASE("the page's map lists tensors in the order of the step that differs") {
  const auto trace_with = [](float last) {
    return trace_text({record_at(0, "weights"), record_at(1, "loss", 0),
                       record_at<float>(1, "weights", -1, {1, last})});
  };
  const ScratchFolder folder;
  REQUIRE(diff_texts(trace_with(2), trace_with(3), {"--html", folder.path("r.html")}).status == 1);
  const std::string html = read_file(folder.path("r.html"));
  CHECK(html.find("<bdi>loss") < html.find("<bdi>weights"));
  CHECK_THAT(html, contains(R"(title="step 0: same bits")") &&
                       contains(R"(title="step 1: gross difference")"));
}

TEST_CASE("likely causes come from the two headers") {
  const auto [old_part, new_part, kind] = GENERATE(table<std::string, std::string, std::string>({
      {R"("seed":"42")", R"("seed":"7")", "seed"},
      {R"("intra_op":1)", R"("intra_op":2)", "threads"},
      {"EPYC", "Xeon", "hardware"},
      {R"("MPI":"4")", R"("MPI":"4","MKL":"1")", "libraries"},
      {"OMP_NUM_THREADS", "MKL_CBWR", "variables"},
      {R"("deterministic":"on")", R"("deterministic":"off")", "options"},
      {R"("trace":"x")", R"("trace":"y")", "race"},
      {"2+1", "3", "sum_order"},
  }));
  const std::string text = plain_trace(1);
  const cli::Difference drift{record_at(0, "w"), record_at(0, "w"), Severity::rounding};
  const auto causes = cli::likely_causes(
      reader_of(text).summary().header,
      reader_of(with_replaced(text, old_part, new_part)).summary().header, drift);
  REQUIRE(causes.size() == 1);
  CHECK(causes[0].kind == kind);
}

TEST_CASE("the kind of CPU is a cause if both traces have it, and another one under portable") {
  const auto causes_for = [](std::string_view portable, std::string_view other_kind) {
    const auto header_with = [&](std::string_view kind) {
      const std::string text = with_replaced(plain_trace(1), R"("trace":"x")", portable);
      return reader_of(with_replaced(text, R"("cpu":)", std::string(kind) + R"("cpu":)"))
          .summary()
          .header;
    };
    return cli::likely_causes(
        header_with(R"("cpu_kind":"AMD",)"), header_with(other_kind),
        cli::Difference{record_at(0, "w"), record_at(0, "w"), Severity::rounding});
  };
  CHECK_THAT(causes_for(R"("portable":"off")", R"("cpu_kind":"Intel",)").at(0).text,
             contains("cpu_kind is Intel, not AMD") && contains("`portable`"));
  CHECK(causes_for(R"("portable":"off")", "").at(0).kind == "race");
  CHECK_THAT(causes_for(R"("portable":"on")", R"("cpu_kind":"Intel",)").back().text,
             contains("does not cover"));
}

TEST_CASE("another thread count is not blamed first for other inputs") {
  const std::string text = plain_trace(1);
  const auto likeliest = [&](const Record& expected, const Record& found) {
    return cli::likely_causes(reader_of(text).summary().header,
                              reader_of(with_replaced(text, R"("intra_op":1)", R"("intra_op":2)"))
                                  .summary()
                                  .header,
                              cli::Difference{expected, found, cli::severity_of(expected, found)})
        .at(0)
        .kind;
  };
  CHECK(likeliest(record_at<int>(0, "ids", 0), record_at<int>(0, "ids", 0, {1, 3})) == "unseeded");
  CHECK(likeliest(record_at(0, "loss", 0), record_at<float>(0, "loss", 0, {1, 3})) == "unseeded");
  CHECK(likeliest(record_at(0, "noise"), record_at<float>(0, "noise", -1, {1, 3})) == "threads");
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

TEST_CASE("a shorter trace is never identical") {
  const std::string text = plain_trace(3);
  const auto shorter = report_in(diff_texts(text, plain_trace(2)), 1, "differs");
  CHECK(shorter["first_difference"]["step"] == 2);
  CHECK(shorter["first_difference"]["kind"] == "missing");
  CHECK(report_in(diff_texts(plain_trace(2), text), 1, "differs")["first_difference"]["kind"] ==
        "extra");

  const std::string endless = text.substr(0, text.rfind('{'));
  report_in(diff_texts(text, endless), 1, "differs");
  report_in(diff_texts(endless, text), 1, "differs");
  report_in(diff_texts(endless, endless), 2, "incomplete");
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

TEST_CASE("an empty, damaged or newer trace is refused, even beside itself") {
  const std::string text = plain_trace(2);
  const std::string line = text.substr(text.find('\n') + 1, format_1_records.find('\n') + 1);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {trace_text({}), "is empty"},
      {"step,loss\n1,2\n", "is not a trace"},
      {line, "header is missing"},
      {R"({"type":"header","format":2})", "has format 2"},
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

TEST_CASE("tensor names stay text in every report") {
  const std::string name =
      "\"q\" 'p' <script>alert(1)</script> & ]]>\nline\x1b[2J 重み وزن \xE2\x80\xAE {}";
  const ScratchFolder folder;
  const std::string first = trace_text({record_at(0, name)});
  const std::string second = trace_text({record_at<float>(0, name, -1, {5, 6})});
  const Outcome outcome = diff_texts(
      first, second, {"--html", folder.path("r.html"), "--junit", folder.path("new/r.xml")});
  REQUIRE(outcome.status == 1);
  CHECK_THAT(outcome.out, contains(R"(</script> & ]]>\x0aline\x1b[2J 重み وزن \u202e {})"));
  CHECK(report_in(diff_texts(first, second), 1, "differs")["first_difference"]["tensor"] == name);

  const std::string html = read_file(folder.path("r.html"));
  CHECK_THAT(html, contains("&quot;q&quot; 'p' &lt;script&gt;") && contains("重み"));
  for (const char* markup : {"<script", "\"q\"", "\x1b", "http:", "https:", "src="})
    CHECK(occurrences(html, markup) == 0);

  const Outcome junit =
      run({"python3", "-c",
           "import sys, xml.etree.ElementTree as x; t = x.parse(sys.argv[1]);"
           "print(t.find('testsuite').get('failures'), t.find('.//failure').get('message'))",
           folder.path("new/r.xml")},
          {"PYTHONUTF8=1"});
  CHECK_THAT(junit.out,
             contains("1 differs: first at step 0, '\"q\" 'p' <script>alert(1)</script> & ]]>") &&
                 contains("重み"));
  CHECK(cli::printable("\xFF\xC0\x80\xED\xA0\x80\xC2\x9B\xE9") ==
        R"(\xff\xc0\x80\xed\xa0\x80\u009b\xe9)");
}

TEST_CASE("a report does not overwrite a trace") {
  const ScratchFolder folder;
  const std::string trace = folder.write("trace.jsonl", plain_trace(1));
  CHECK(run({product_program("distinit"), "diff", folder.path(), trace, "--html", trace}).status ==
        2);
  CHECK(read_file(trace) == plain_trace(1));
}

TEST_CASE("a million records are compared in little memory", "[long]") {
  const ScratchFolder folder;
  for (const std::string side : {"a", "b"}) {
    detail::TraceWriter writer(folder.path(side));
    writer.add_line(format_1_header);
    Record record = record_at(0, "");
    for (int i = 0; i < 1'000'000; ++i) {
      record.step = i / 50;
      record.name = fmt::format("layer{}", i % 50);
      if (side == "b" && i == 999'999) record.fingerprint.low ^= 1U;
      writer.add_replicated(record);
      if (i % 1000 == 0) writer.flush();
    }
    writer.finish(/*is_whole=*/true);
  }
  // 32 MiB of heap, for two traces of 200 MB.
  const auto report = report_in(run({"prlimit", "--data=33554432", product_program("distinit"),
                                     "diff", "--json", folder.path("a"), folder.path("b")}),
                                1, "differs");
  CHECK(report["first_difference"]["step"] == 19999);
  CHECK(report["spread"]["differing_records"] == 1);
}

}  // namespace
}  // namespace distinit::test
