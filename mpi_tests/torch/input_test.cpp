// The trainer's flags, text, batches and files: all that needs neither LibTorch nor MPI.

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <csignal>
#include <distinit/error.hpp>
#include <filesystem>
#include <functional>
#include <numeric>
#include <set>
#include <sstream>

#include "licenses.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"
#include "trainer/batch.hpp"
#include "trainer/corpus.hpp"
#include "trainer/files.hpp"
#include "trainer/recipe.hpp"
#include "trainer/safetensors.hpp"
#include "trainer/text.hpp"

namespace distinit::test {
namespace {

using namespace std::string_literals;
namespace safetensors = trainer::safetensors;

trainer::ModelShape small_shape() { return trainer::settings_for("small").shape; }

Words tokens_in(std::string_view text) {
  Words tokens;
  trainer::for_each_token(text, "text",
                          [&](const auto& token) { tokens.push_back(trainer::folded(token)); });
  return tokens;
}

trainer::Corpus corpus_of(std::string_view text) {
  const ScratchFolder folder;
  return trainer::read_corpus({folder.write("text", text)}, small_shape());
}

std::string with_line_ends(std::string_view text, std::string_view line_end) {
  std::string result;
  for (const char& byte : text) result += byte == '\n' ? line_end : std::string_view(&byte, 1);
  return result;
}

trainer::CommandLine parse_flags(std::vector<const char*> words) {
  words.insert(words.begin(), "distinit-train");
  return trainer::read_command_line(static_cast<int>(words.size()), words.data());
}

std::string safetensors_file(const std::string& header, std::size_t data_bytes) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.data(), length.size()) + header + std::string(data_bytes, '\0');
}

safetensors::Header header_in(const std::string& bytes) {
  std::istringstream file(bytes);
  return safetensors::read_header(file, "file");
}

TEST_CASE("text is cut into words, ideographs and marks, each with one spelling") {
  CHECK(tokens_in("Don't\tstop, 42x!") == Words{"don", "'", "t", "stop", ",", "42x", "!"});
  CHECK(tokens_in("Stra\u00DFe STRASSE \uFB01n") == Words{"strasse", "strasse", "fin"});
  CHECK(tokens_in("caf\u00E9\u00A0CAFE\u0301") == Words{"caf\u00E9", "caf\u00E9"});
  CHECK(tokens_in("\uFEFF\"hy\u00ADphen\f\x1A") == Words{"\"", "hyphen"});
  CHECK(tokens_in("你好！привет") == Words{"你", "好", "!", "привет"});
  CHECK(tokens_in(std::string(70, 'a')) == Words{std::string(64, 'a'), "aaaaaa"});
}

TEST_CASE("a BOM, line ends, blank lines and letter case leave the corpus as it is") {
  const std::string text = read_file(license("Apache-2.0"));
  const std::string clean = corpus_of(text).fingerprint();
  std::string capitals = text;
  for (char& letter : capitals) letter = static_cast<char>(std::toupper(letter));

  CHECK(corpus_of("\uFEFF" + with_line_ends(text, "\r\n")).fingerprint() == clean);
  CHECK(corpus_of(with_line_ends(text, "\r")).fingerprint() == clean);
  CHECK(corpus_of(with_line_ends(text, " \n\n")).fingerprint() == clean);
  CHECK(corpus_of(capitals).fingerprint() == clean);
  CHECK(corpus_of(text + "license").fingerprint() != clean);
}

TEST_CASE("the vocabulary has the commonest words, and a corpus keeps its fingerprint") {
  std::string text;
  for (int i = 0; i < 3000; ++i) text += fmt::format("The cat saw the word{}. ", i);
  const trainer::Corpus corpus = corpus_of(text);

  REQUIRE(corpus.vocabulary.size() == 2048);
  CHECK(corpus.vocabulary_text().starts_with(
      "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\nsaw\n.\nword0\nword1\n"));
  CHECK(std::ranges::equal(corpus.sentence(1), std::array{5, 6, 7, 5, 10, 8}));
  CHECK(corpus.sentence(2999)[4] == trainer::unknown_token);
  CHECK(corpus.training.samples() == 2870);
  CHECK(corpus.validation.first == 2871);
  CHECK(corpus.validation.samples() == 128);
  // Checkpoints hold it, so if it changed they would no longer resume.
  CHECK(corpus.fingerprint() == "4c52acfa544432371251ce407e83eeb2");
}

TEST_CASE("data that cannot be trained on is refused with its cause") {
  const ScratchFolder folder;
  const auto read = [](const std::string& path) {
    return trainer::read_corpus({path}, small_shape());
  };
  CHECK_THROWS_WITH(read(folder.path("absent")), contains("absent': No such file"));
  CHECK_THROWS_WITH(read(folder.path()), contains("is a folder"));
  CHECK_THROWS_WITH(corpus_of(""), contains("is empty"));
  CHECK_THROWS_WITH(corpus_of("\uFEFF \r\n"), contains("is empty"));
  CHECK_THROWS_WITH(corpus_of("Too short."), contains("needs 30 sentences and it has 1"));
  CHECK_THROWS_WITH(corpus_of("text\0more"s), contains("is binary"));
  CHECK_THROWS_WITH(corpus_of("\xFF\xFEt\0"s), contains("is UTF-16"));
  CHECK_THROWS_WITH(corpus_of("one\ncaf\xE9 two"), contains("line 2 has the byte 0xE9"));
  CHECK_THROWS_WITH(corpus_of("cut \xE4\xBD"), contains("is not UTF-8"));

  const std::string huge = folder.write("huge", "");
  std::filesystem::resize_file(huge, trainer::max_text_bytes + 1);
  CHECK_THROWS_WITH(read(huge), contains("exceeds 1 GiB"));
}

TEST_CASE("samples are paired and masked as BERT's are, whichever leaf holds them") {
  const trainer::ModelShape shape = small_shape();
  const trainer::Corpus corpus = trainer::read_corpus({license("GPL-3")}, shape);
  const RandomStream masking(42, "masking");
  const auto batch_of = [&](std::int64_t step, const std::vector<std::int64_t>& samples) {
    return trainer::make_batch(corpus, corpus.training, shape, masking, step, samples);
  };
  std::vector<std::int64_t> all(corpus.training.samples());
  std::iota(all.begin(), all.end(), 0);
  const trainer::Batch batch = batch_of(0, all);

  const auto count = [](const auto& values, std::int64_t value) {
    return static_cast<double>(std::ranges::count(values, value));
  };
  const auto samples = static_cast<double>(all.size());
  const auto predictions = static_cast<double>(batch.predictions());
  const double words = samples * (shape.tokens - 3) - count(batch.tokens, trainer::padding_token);
  REQUIRE(batch.tokens.size() == all.size() * shape.tokens);
  CHECK(count(batch.tokens, trainer::separator_token) == 2 * samples);
  CHECK(std::abs(count(batch.is_next, 1) / samples - 0.5) < 0.08);
  CHECK(std::abs(predictions / words - 0.15) < 0.01);
  CHECK(std::abs(count(batch.tokens, trainer::mask_token) / predictions - 0.8) < 0.04);
  CHECK(std::set(batch.positions.begin(), batch.positions.end()).size() == batch.positions.size());

  const auto eighth = std::span(batch.tokens).subspan(std::size_t{7} * shape.tokens, shape.tokens);
  CHECK(std::ranges::equal(batch_of(0, {7}).tokens, eighth));
  CHECK_FALSE(std::ranges::equal(batch_of(1, {7}).tokens, eighth));
}

TEST_CASE("flags override the model's defaults in any order, and bad ones are named") {
  const trainer::CommandLine line = parse_flags(
      {"--batch", "010", "--data", "a", "b", "--model", "BERT-1", "--sum=Plain", "--data", "c"});
  REQUIRE(line.usage_error.value_or("").empty());
  CHECK(line.settings.data == Words{"a", "b", "c"});
  CHECK(line.settings.batch == 10);
  CHECK(line.settings.shape.vocabulary == 30'522);
  CHECK(line.settings.learning_rate == 0.1);
  CHECK(line.settings.plain_sum);

  const auto usage_error = [](const char* flag, const char* value) {
    return parse_flags({"--data", ".", flag, value}).usage_error.value_or("");
  };
  CHECK_THAT(usage_error("--steps", "-1"), contains("--steps is '-1'; give a whole number from 0"));
  CHECK_THAT(usage_error("--leaves", "2.5"), contains("--leaves is '2.5'"));
  CHECK_THAT(usage_error("--dropout", "nan"), contains("--dropout is 'nan'"));
  CHECK_THAT(usage_error("--model", "gpt"), contains("bert-1"));
  CHECK_THAT(usage_error("--stpes", "1"), contains("--stpes"));
  CHECK_THAT(usage_error("--resume", ""), contains("--resume is empty"));
  CHECK_THAT(usage_error("--checkpoint-every", "1"), contains("add --checkpoint FILE"));
  CHECK_THAT(usage_error("--checkpoint", "./"), contains("would overwrite the data"));
  CHECK_THAT(parse_flags({}).usage_error.value_or(""), contains("--data is required"));
  CHECK_THAT(parse_flags({"--help"}).help_text.value_or(""), contains("--gpu-overflow"));
}

TEST_CASE("a recipe that differs names each flag") {
  const trainer::Recipe ours{{"model", "small"}, {"data", "aa"}, {"seed", "1"}};
  CHECK_NOTHROW(trainer::require_same(ours, ours, "it"));
  CHECK_THROWS_WITH(
      trainer::require_same(ours, {{"model", "small"}, {"data", "bb"}, {"seed", "2"}}, "it"),
      contains("--data (fingerprint bb, not aa)") && contains("--seed 2 (not 1)"));
  CHECK_THROWS_WITH(
      trainer::require_same(ours, {{"model", "bert-1"}, {"data", "bb"}, {"seed", "1"}}, "it"),
      contains("--model bert-1 (not small)") && !contains("--data"));
}

TEST_CASE("a safetensors header that is not valid is refused") {
  const auto with_offsets = [](const std::string& offsets, std::size_t data_bytes) {
    return header_in(safetensors_file(
        R"({"a":{"dtype":"F32","shape":[2],"data_offsets":)" + offsets + "}}", data_bytes));
  };
  CHECK(with_offsets("[0,8]", 8).tensors.at(0).shape == std::vector<std::int64_t>{2});
  CHECK_THROWS_WITH(with_offsets("[0,8]", 7), contains("is truncated"));
  CHECK_THROWS_WITH(with_offsets("[0,8]", 9), contains("after its last tensor"));
  CHECK_THROWS_WITH(with_offsets("[4,8]", 8), contains("leave a gap"));
  for (const char* offsets :
       {"[8,0]", "[-8,0]", "[0]", "[0,8.0]", "8", "[0,18446744073709551615]"}) {
    CHECK_THROWS_WITH(with_offsets(offsets, 8), contains("\"a\" is malformed"));
  }
  CHECK_THROWS_WITH(header_in(""), contains("is truncated"));
  CHECK_THROWS_WITH(header_in(read_file(license("BSD"))), contains("has no header"));
  CHECK_THROWS_WITH(header_in("\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF{}"), contains("exceeds 16 MiB"));
  CHECK_THROWS_WITH(header_in(safetensors_file("{\"a\":", 0)), contains("is not JSON"));
  CHECK_THROWS_WITH(header_in(safetensors_file(R"({"__metadata__":{"step":1}})", 0)),
                    contains("is malformed"));
  CHECK_THROWS_WITH(header_in(safetensors_file("{\"a\":" + std::string(400'000, '['), 0)),
                    contains("tensors or levels"));
}

TEST_CASE("a safetensors file cut anywhere is refused, and a changed one never misleads") {
  const std::vector<float> values{1, 2, 3, 4, 5, 6};
  const std::array views{view_of("b\"\n", values, {2, 3}), view_of("a", values)};
  const std::string file =
      safetensors::encode_header({{"step", "5"}}, views) + std::string(48, '\0');
  const safetensors::Header header = header_in(file);
  CHECK(header.metadata == safetensors::Metadata{{"step", "5"}});
  CHECK(header.tensors.at(0).name == "b\"\n");
  CHECK(header.tensors.at(1).offset == file.size() - 24);

  for (std::size_t size = 0; size < file.size(); ++size) {
    CHECK_THROWS_WITH(header_in(file.substr(0, size)), contains("is truncated"));
  }
  RandomStream random(1, "damage");
  for (int trial = 0; trial < 3000; ++trial) {
    std::string changed = file;
    changed[random() % changed.size()] = static_cast<char>(random());
    try {
      for (const safetensors::Entry& entry : header_in(changed).tensors) {
        REQUIRE(entry.offset + entry.size <= changed.size());
      }
    } catch (const Error& error) {
      REQUIRE(error.kind() == ErrorKind::input);
    }
  }
}

TEST_CASE("a file is replaced only at the commit, and links to it stay") {
  const ScratchFolder folder;
  const std::string path = folder.write("model", "old");
  std::filesystem::create_symlink(path, folder.path("latest"));
  const bool commits = GENERATE(false, true);
  {
    trainer::ReplacementFile file(folder.path("latest"));
    file.write(std::as_bytes(std::span(std::string_view("new"))));
    CHECK(read_file(path) == "old");
    if (commits) file.commit();
  }
  CHECK(read_file(path) == (commits ? "new" : "old"));
  CHECK(std::filesystem::is_symlink(folder.path("latest")));
  CHECK_FALSE(std::filesystem::exists(path + ".partial"));
  CHECK_THROWS_WITH(trainer::require_writable(folder.path()), contains("a folder or a device"));
  CHECK_THROWS_WITH(trainer::require_writable(folder.path("no/model")), contains("No such file"));
}

/// The child's exit status is 0 if `work` returns true.
pid_t start_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(work() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

int wait_status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void replace_file(const std::string& path, const std::string& text) {
  trainer::ReplacementFile file(path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

TEST_CASE("a kill during a save leaves the old file whole, and the next save tidies up") {
  const ScratchFolder folder;
  const std::string path = folder.write("model", "old");
  wait_status_of(start_child([&] {
    trainer::ReplacementFile file(path);
    file.write(std::as_bytes(std::span(std::string_view("half of it"))));
    return std::raise(SIGKILL) == 0;
  }));
  CHECK(read_file(path) == "old");
  CHECK(read_file(path + ".partial") == "half of it");
  replace_file(path, "new");
  CHECK(read_file(path) == "new");
  CHECK_FALSE(std::filesystem::exists(path + ".partial"));
}

TEST_CASE("a save that passes ulimit -f names that cause") {
  const ScratchFolder folder;
  const std::string path = folder.write("model", "old");
  const pid_t child = start_child([&] {
    constexpr rlimit limit{.rlim_cur = 1000, .rlim_max = 1000};
    setrlimit(RLIMIT_FSIZE, &limit);
    try {
      replace_file(path, std::string(2000, 'x'));
    } catch (const Error& error) {
      return std::string_view(error.what()).ends_with("Raise ulimit -f");
    }
    return false;
  });
  CHECK(wait_status_of(child) == 0);
  CHECK(read_file(path) == "old");
}

TEST_CASE("jobs that save to one path never leave half a file there") {
  const ScratchFolder folder;
  const std::string path = folder.path("model");
  constexpr std::size_t size = 100'000;
  const auto save_often = [&] {
    for (int save = 0; save < 50; ++save) {
      replace_file(path, std::string(size, 'x'));
      if (std::filesystem::file_size(path) != size) return false;
    }
    return true;
  };
  for (const pid_t child :
       {start_child(save_often), start_child(save_often), start_child(save_often)})
    CHECK(wait_status_of(child) == 0);
}

TEST_CASE("a link to a new file stays, and a replaced file keeps its permissions") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  fs::create_symlink("model", folder.path("latest"));
  trainer::ReplacementFile(folder.path("latest")).commit();
  CHECK(fs::is_symlink(folder.path("latest")));
  const fs::perms secret = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(folder.path("model"), secret);
  trainer::ReplacementFile(folder.path("latest")).commit();
  CHECK(fs::status(folder.path("model")).permissions() == secret);
}

}  // namespace
}  // namespace distinit::test
