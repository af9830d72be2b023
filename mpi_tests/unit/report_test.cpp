// The forms of a report.

#include "made_up_traces.hpp"
#include "report/escape.hpp"

namespace distinit::test {
namespace {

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

}  // namespace
}  // namespace distinit::test
