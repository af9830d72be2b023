#include <fmt/format.h>

#include <bit>
#include <distinit/audit.hpp>
#include <distinit/error.hpp>
#include <numeric>

#include "collective/job.hpp"
#include "support/catch.hpp"
#include "support/job.hpp"

namespace distinit::test {
namespace {

/// The message of the error that auditing `tensors` throws; empty if there is none.
std::string audit_error(const std::vector<TensorView>& tensors,
                        ErrorKind kind = ErrorKind::divergence, std::int64_t step = 5) {
  try {
    Audit(job()).replicated(step, "model", tensors);
  } catch (const Error& error) {
    CHECK(error.kind() == kind);
    return error.what();
  }
  return {};
}

std::string named_ranks(const std::vector<int>& ranks) {
  return detail::channel_of(job()).host_map().describe(ranks);
}

std::string all_ranks_but(int odd) {
  std::vector<int> ranks(job().size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase(ranks, odd);
  return named_ranks(ranks);
}

TEST_CASE("ranks that hold the same pass, with NaNs, scalars and empty tensors too") {
  const std::vector<float> values{1, std::bit_cast<float>(0x7FC00001U), -0.0F};
  const std::vector<std::int64_t> count{7};
  CHECK(audit_error({view_of("w", values), view_of("n", count, {}),
                     view_of("none", std::span<const float>(), {3, 0})})
            .empty());
  CHECK(audit_error({}).empty());
  CHECK_NOTHROW(Audit(job()).replicated(0, "plain", values));
}

TEST_CASE("one flipped bit is named with its step, tensor, rank, element and values") {
  if (job().size() < 3) return;
  const int odd = GENERATE(0, 1, job().size() - 1);
  const std::vector<float> bias(10, 1);
  std::vector<float> weights(600'000, 0.5F);  // More than two of the pieces that ranks compare.
  if (job().rank() == odd) weights[300'017] = weights[599'999] = std::bit_cast<float>(0x3F000001U);

  const std::string message =
      audit_error({view_of("bias", bias), view_of("fc", weights, {600, 1000})});
  CHECK_THAT(message, contains(fmt::format("at step 5 on 'model/fc': {} differs from {}\n",
                                           named_ranks({odd}), all_ranks_but(odd))));
  CHECK_THAT(message,
             contains(fmt::format("element 300017 at [300,17] is 0.50000006 (0x3f000001), where "
                                  "rank {} has 0.5 (0x3f000000); 2 of 600000 elements differ",
                                  odd == 0 ? 1 : 0)));
  CHECK(audit_error({view_of("bias", bias)}).empty());
}

TEST_CASE("a tie names both sides") {
  if (job().size() % 2 != 0) return;
  std::vector<int> sides[2];
  for (int rank = 0; rank < job().size(); ++rank) sides[rank % 2].push_back(rank);
  const std::vector<double> zero{job().rank() % 2 == 0 ? 0.0 : -0.0};
  const std::string message = audit_error({view_of("z", zero)});
  CHECK_THAT(message, contains(named_ranks(sides[1]) + " differ"));
  CHECK_THAT(message, contains(named_ranks(sides[0]) + ", and no side has a majority"));
  CHECK_THAT(message, contains("(0x8000000000000000)"));
}

TEST_CASE("the majority is that of the first tensor in dispute") {
  if (job().size() < 3) return;
  const std::vector<int> first{job().rank() == 2 ? -1 : 1};
  const std::vector<int> second{job().rank()};
  const std::string message = audit_error({view_of("a", first), view_of("b", second)});
  CHECK_THAT(message,
             contains("'model/a': " + named_ranks({2}) + " differs from " + all_ranks_but(2)));
  CHECK_THAT(message, contains("element 0 is -1, where rank 0 has 1"));
  CHECK_THAT(audit_error({view_of("b", second)}), contains(named_ranks({2}) + ": element 0 is 2"));
}

TEST_CASE("shapes, types, names and the length of the list are compared") {
  if (job().size() < 3) return;
  const int odd = GENERATE(0, job().size() - 1);
  const std::vector<float> floats(6);
  const std::vector<std::int32_t> integers(6);
  const TensorView usual = view_of("w", floats, {2, 3});
  const auto complaint = [&](const std::vector<TensorView>& instead) {
    const std::string message = audit_error(job().rank() == odd ? instead : std::vector{usual});
    CHECK_THAT(message, contains(named_ranks({odd}) + " differs from " + all_ranks_but(odd)));
    return message;
  };
  CHECK_THAT(complaint({view_of("w", floats, {3, 2})}),
             contains("'model/w' as float32[3,2], where"));
  CHECK_THAT(complaint({view_of("w", integers, {2, 3})}), contains("as int32[2,3], where"));
  CHECK_THAT(complaint({view_of("w", std::span(floats).first(2))}),
             contains("as float32[2], where"));
  CHECK_THAT(complaint({view_of("v", floats, {2, 3})}),
             contains("on 'model/w'") && contains("'model/v' as"));
  CHECK_THAT(complaint({}),
             contains("on 'model/w'") && contains("a list that ends after 0 tensors"));
  CHECK_THAT(complaint({usual, view_of("extra", floats)}), contains("on 'model/extra'"));
}

TEST_CASE("ranks at different steps are a mismatch") {
  if (job().size() < 2) return;
  CHECK_THAT(audit_error({}, ErrorKind::mismatch, job().rank() == 1 ? 8 : 9),
             contains("at step 8") && contains("at step 9"));
}

TEST_CASE("a bad tensor on one rank throws on all") {
  const std::vector<float> values(6);
  const bool is_odd = job().rank() == job().size() - 1;
  const auto shape = GENERATE(std::vector<std::int64_t>{7}, std::vector<std::int64_t>{-2, -3},
                              std::vector<std::int64_t>{6, 1 + (std::int64_t{1} << 62U)});
  CHECK_THAT(
      audit_error({is_odd ? view_of("w", values, shape) : view_of("w", values)}, ErrorKind::input),
      contains("'model/w' is float32[") && contains("24 bytes"));
  CHECK_THAT(audit_error({view_of(std::string(5000, 'x'), values)}, ErrorKind::input),
             contains("4096 bytes"));
  CHECK_THROWS_WITH(Audit(job()).record(0, "loss", -1, values), contains("leaf -1"));
}

}  // namespace
}  // namespace distinit::test
