#include "runtime/portable.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>

#include "facts/processor.hpp"
#include "facts/shared_library.hpp"
#include "support/launch.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

void skip_without_avx2() {
  if (!detail::has_avx2_and_fma()) skip("portable needs an x86-64 CPU with AVX2");
}

template <class Signature>
Signature* replacement(const char* name) {
  skip_without_avx2();
  return detail::SharedLibrary::load(build_path("lib/libdistinit_portable.so").c_str())
      .find<Signature>(name);
}

/// The arguments of BLAS's sgemm.
struct MatrixProduct {
  char transpose_a, transpose_b;
  int m, n, k, padding;
  float alpha, beta;
  std::vector<float> a{}, b{}, c{};

  [[nodiscard]] int lda() const { return (transpose_a == 'N' ? m : k) + padding; }
  [[nodiscard]] int ldb() const { return (transpose_b == 'n' ? k : n) + padding; }
  [[nodiscard]] int ldc() const { return m + padding; }

  void fill() {
    std::mt19937 engine(m + n + k);
    for (auto [values, count] : {std::pair{&a, lda() * (transpose_a == 'N' ? k : m)},
                                 {&b, ldb() * (transpose_b == 'n' ? n : k)},
                                 {&c, ldc() * n}}) {
      for (int i = 0; i < count; ++i) values->push_back(std::normal_distribution<float>()(engine));
    }
  }

  [[nodiscard]] std::vector<float> by_kernels() const {
    using Sgemm =
        void(const char*, const char*, const int*, const int*, const int*, const float*,
             const float*, const int*, const float*, const int*, const float*, float*, const int*);
    const std::array strides{lda(), ldb(), ldc()};
    std::vector<float> result = c;
    replacement<Sgemm>("sgemm_")(&transpose_a, &transpose_b, &m, &n, &k, &alpha, a.data(),
                                 &strides[0], b.data(), &strides[1], &beta, result.data(),
                                 &strides[2]);
    return result;
  }

  /// As docs/formats.md defines it, for runs of 256.
  [[nodiscard]] std::vector<float> by_definition(int run) const {
    std::vector<float> result = c;
    for (int element = 0; element < m * n; ++element) {
      const int i = element % m;
      const int j = element / m;
      float& total = result[j * ldc() + i];
      total *= beta;
      for (int first = 0; first < k; first += run) {
        float sum = 0;
        for (int l = first; l < std::min(k, first + run); ++l) {
          sum = std::fma(a[transpose_a == 'N' ? l * lda() + i : i * lda() + l],
                         b[transpose_b == 'n' ? j * ldb() + l : l * ldb() + j], sum);
        }
        total = std::fma(alpha, sum, total);
      }
    }
    return result;
  }
};

TEST_CASE("the portable matrix product has the bits of its definition, for any shape") {
  skip_without_avx2();
  check_property([] {
    const int longest = pick(0, 3);
    MatrixProduct product{
        *rc::gen::element('N', 'T'),          *rc::gen::element('n', 't'),
        pick(0, longest == 0 ? 450 : 70),     pick(0, longest == 1 ? 110 : 9),
        pick(0, longest == 2 ? 600 : 20),     pick(1, 4),
        *rc::gen::element(1.0F, -0.3F, 0.0F), *rc::gen::element(0.0F, 1.0F, 0.7F)};
    product.fill();
    RC_ASSERT(product.by_kernels() == product.by_definition(256));
  });

  MatrixProduct deep{'T', 't', 203, 7, 600, 0, 1, 0};
  deep.fill();
  const std::vector<float> expected = deep.by_definition(256);
  CHECK(expected != deep.by_definition(128));
  std::ranges::fill(deep.c, std::numeric_limits<float>::quiet_NaN());
  CHECK(deep.by_kernels() == expected);
}

TEST_CASE("portable keeps a user's preloads, and refuses the variables that defeat it") {
  skip_without_avx2();
  detail::Findings findings;
  const auto variables = portable_variables({{"LD_PRELOAD", "libmine.so"},
                                             {"MKL_CBWR", "compatible"},
                                             {"GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F"}},
                                            findings);
  CHECK_THAT(variables.at("LD_PRELOAD"), Catch::StartsWith("libmine.so:/"));
  CHECK(portable_variables(variables, findings).empty());
  CHECK(findings.errors.empty());

  const auto [name, value] = GENERATE(table<std::string, std::string>({
      {"ATEN_CPU_CAPABILITY", "avx512"},
      {"MKL_CBWR", "AVX2"},
      {"OPENBLAS_CORETYPE", "SkylakeX"},
      {"NPY_ENABLE_CPU_FEATURES", "AVX2"},
      {"GLIBC_TUNABLES", "glibc.malloc.check=1:glibc.cpu.hwcaps=-AVX512F,-FMA"},
  }));
  static_cast<void>(portable_variables({{name, value}}, findings));
  REQUIRE(findings.errors.size() == 1);
  CHECK_THAT(findings.errors[0], contains(name + " is set to '" + value + "'; unset it"));
}

}  // namespace
}  // namespace distinit::test
