// Comparing the traces of two audits, and naming the cause.

#include <fmt/format.h>

#include "made_up_traces.hpp"
#include "trace/causes.hpp"

namespace distinit::test {
namespace {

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
