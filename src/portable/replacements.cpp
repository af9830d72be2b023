// Portable mode's replacements for functions of MKL, BLAS and PyTorch whose results depend on the
// CPU. Each has the symbol name of the original, so calls can be redirected to it.

#include <algorithm>
#include <cmath>

#include "portable/product.hpp"
#include "portable/replacement.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are those of MKL and BLAS.

// MKL computes these vector functions from an approximate reciprocal, which Intel and AMD round
// differently. The replacements use the C library, and ignore MKL's last argument, the accuracy.
#define DISTINIT_REPLACE_VML(name, Real, function)                                    \
  DISTINIT_REPLACEMENT void name(int count, const Real input[], Real output[]) {      \
    std::transform(input, input + count, output, [](Real x) { return function(x); }); \
  }

DISTINIT_REPLACE_VML(vmsAcos, float, std::acos)
DISTINIT_REPLACE_VML(vmdAcos, double, std::acos)
DISTINIT_REPLACE_VML(vmsAsin, float, std::asin)
DISTINIT_REPLACE_VML(vmdAsin, double, std::asin)
DISTINIT_REPLACE_VML(vmsAtan, float, std::atan)
DISTINIT_REPLACE_VML(vmdAtan, double, std::atan)
DISTINIT_REPLACE_VML(vdLn, double, std::log)
DISTINIT_REPLACE_VML(vmdLn, double, std::log)
DISTINIT_REPLACE_VML(vmsLog10, float, std::log10)
DISTINIT_REPLACE_VML(vmdLog10, double, std::log10)
DISTINIT_REPLACE_VML(vmsLog2, float, std::log2)
DISTINIT_REPLACE_VML(vmdLog2, double, std::log2)
DISTINIT_REPLACE_VML(vmsSqrt, float, std::sqrt)
DISTINIT_REPLACE_VML(vmdSqrt, double, std::sqrt)
DISTINIT_REPLACE_VML(vmsTan, float, std::tan)
DISTINIT_REPLACE_VML(vmdTan, double, std::tan)

// oneDNN and NNPACK order their sums by the sizes of the caches, so PyTorch must do without them.
DISTINIT_REPLACEMENT bool is_onednn_enabled() __asm__("_ZNK2at7Context17userEnabledMkldnnEv");
DISTINIT_REPLACEMENT bool is_nnpack_enabled() __asm__("_ZNK2at7Context17userEnabledNNPACKEv");
bool is_onednn_enabled() { return false; }
bool is_nnpack_enabled() { return false; }

// Without oneDNN, convolutions become matrix products. MKL's only portable product uses SSE2 and is
// too slow, so we supply our own.
DISTINIT_REPLACEMENT void sgemm_(const char* transpose_a, const char* transpose_b, const int* m,
                                 const int* n, const int* k, const float* alpha, const float* a,
                                 const int* lda, const float* b, const int* ldb, const float* beta,
                                 float* c, const int* ldc) {
  using distinit::portable::MatrixView;
  const auto view = [](const float* data, int stride, char transpose) {
    return transpose == 'n' || transpose == 'N' ? MatrixView{data, 1, stride}
                                                : MatrixView{data, stride, 1};
  };
  distinit::portable::multiply({*m, *n, *k, view(a, *lda, *transpose_a),
                                view(b, *ldb, *transpose_b), c, *ldc, *alpha, *beta});
}

// NOLINTEND(readability-identifier-naming)
