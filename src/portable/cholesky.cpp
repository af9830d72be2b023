// In single precision, MKL's Cholesky factorization uses an approximate reciprocal square root,
// which Intel and AMD round differently. In double precision it does not.

#include <dlfcn.h>

#include <cstddef>
#include <cstdlib>

#include "portable/replacement.hpp"

namespace {

/// The last argument is Fortran's hidden length of `half`.
using Factorize = void(const char* half, const int* n, double* a, const int* lda, int* info,
                       std::size_t);

/// Python loads PyTorch privately, so its LAPACK is found only through the calling library.
Factorize* find_for_caller(const void* caller, const char* name) {
  Dl_info library{};
  dladdr(caller, &library);
  void* const handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  void* const function = dlsym(handle, name);
  if (handle != nullptr) dlclose(handle);
  return reinterpret_cast<Factorize*>(function);
}

/// `parts` is 2 for a complex matrix.
void factorize_in_double(Factorize* factorize, int parts, const char* half, const int* n, float* a,
                         const int* lda, int* info) {
  const std::size_t count = *n < 1 ? 0 : (std::size_t{1} * *lda * (*n - 1) + *n) * parts;
  auto* const wide = static_cast<double*>(std::malloc((count + 1) * sizeof(double)));
  *info = -3;  // LAPACK's only way to fail: by blaming the matrix argument.
  if (wide != nullptr && factorize != nullptr) {
    for (std::size_t i = 0; i < count; ++i) wide[i] = a[i];
    factorize(half, n, wide, lda, info, 1);
    for (std::size_t i = 0; i < count; ++i) a[i] = static_cast<float>(wide[i]);
  }
  std::free(wide);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are LAPACK's.
DISTINIT_REPLACEMENT void spotrf_(const char* half, const int* n, float* a, const int* lda,
                                  int* info) {
  factorize_in_double(find_for_caller(__builtin_return_address(0), "dpotrf_"), 1, half, n, a, lda,
                      info);
}

DISTINIT_REPLACEMENT void cpotrf_(const char* half, const int* n, float* a, const int* lda,
                                  int* info) {
  factorize_in_double(find_for_caller(__builtin_return_address(0), "zpotrf_"), 2, half, n, a, lda,
                      info);
}
// NOLINTEND(readability-identifier-naming)
