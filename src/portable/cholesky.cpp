// Portable mode's replacement for LAPACK's single-precision Cholesky factorization. MKL's uses an
// approximate reciprocal square root, which Intel and AMD round differently. Its double-precision
// version does not, so the replacement factorizes in double precision and rounds the result.

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "portable/replacement.hpp"

namespace {

/// The last argument is Fortran's hidden length of `half`.
using Factorize = void(const char* half, const void* n, double* a, const void* lda, void* info,
                       std::size_t);

/// Finds `name` in the library that contains the address `caller`, or in its dependencies. Python
/// loads PyTorch privately, so PyTorch's LAPACK is not in the global scope.
Factorize* find_for_caller(const void* caller, const char* name) {
  Dl_info library{};
  dladdr(caller, &library);
  void* const handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  void* const function = dlsym(handle, name);
  if (handle != nullptr) dlclose(handle);
  return reinterpret_cast<Factorize*>(function != nullptr ? function : dlsym(RTLD_DEFAULT, name));
}

/// Calls `visit(index in the caller's matrix, index in a dense one)` for the triangle that `half`
/// names. The other triangle may belong to other threads. `parts` is 2 for a complex matrix.
template <class Visit>
void for_each_in_half(char half, std::size_t n, std::size_t lda, std::size_t parts, Visit visit) {
  const bool is_upper = half == 'U' || half == 'u';
  for (std::size_t j = 0; j < n; ++j) {
    for (std::size_t i = (is_upper ? 0 : j) * parts; i < (is_upper ? j + 1 : n) * parts; ++i)
      visit(j * lda * parts + i, j * n * parts + i);
  }
}

/// Returns LAPACK's `info`. A negative value is the position of a bad argument, which is also the
/// only way to report a lack of memory.
int factorize_in_double(Factorize* factorize, std::size_t parts, char half, int n, float* a,
                        int lda) {
  if (n <= 0) return n == 0 ? 0 : -2;
  if (lda < n) return -4;
  auto* const wide = static_cast<double*>(std::calloc(parts * n * n, sizeof(double)));
  // 64-bit integers work with a 32-bit LAPACK too, since x86-64 is little-endian.
  const std::int64_t order = n;
  std::int64_t info = 0;
  const bool is_ready = wide != nullptr && factorize != nullptr;
  if (is_ready) {
    for_each_in_half(half, n, lda, parts,
                     [&](auto strided, auto dense) { wide[dense] = a[strided]; });
    factorize(&half, &order, wide, &order, &info, 1);
    for_each_in_half(half, n, lda, parts, [&](auto strided, auto dense) {
      a[strided] = static_cast<float>(wide[dense]);
    });
  }
  std::free(wide);
  return is_ready ? static_cast<int>(info) : -3;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are LAPACK's.
DISTINIT_REPLACEMENT void spotrf_(const char* half, const int* n, float* a, const int* lda,
                                  int* info) {
  *info = factorize_in_double(find_for_caller(__builtin_return_address(0), "dpotrf_"), /*parts=*/1,
                              *half, *n, a, *lda);
}

DISTINIT_REPLACEMENT void cpotrf_(const char* half, const int* n, float* a, const int* lda,
                                  int* info) {
  *info = factorize_in_double(find_for_caller(__builtin_return_address(0), "zpotrf_"), /*parts=*/2,
                              *half, *n, a, *lda);
}
// NOLINTEND(readability-identifier-naming)
