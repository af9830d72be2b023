#pragma once

#include <array>

namespace distinit::detail {

/// The environment variables by which PyTorch and its maths libraries choose their kernels. They
/// change the bits, and do not depend on the number of ranks.
inline constexpr auto kernel_variables = std::to_array<const char*>({
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NPY_DISABLE_CPU_FEATURES",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
});

}  // namespace distinit::detail
