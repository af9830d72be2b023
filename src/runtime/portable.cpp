// Applies the option `portable`, which makes the maths libraries use the same kernels on any x86-64
// CPU with AVX2. Environment variables steer the libraries that have yet to choose. Loaded ones are
// switched by their own functions, and some of their calls are redirected to libdistinit_portable.

#include "runtime/portable.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <distinit/error.hpp>
#include <filesystem>

#include "facts/processor.hpp"
#include "facts/shared_library.hpp"
#include "runtime/rebind.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr auto kernel_choices = std::to_array<std::pair<const char*, std::string_view>>({
    {"ATEN_CPU_CAPABILITY", "avx2"},
    // On AMD's CPUs, MKL ignores every other value.
    {"MKL_CBWR", "COMPATIBLE"},
    // The list has the names of NumPy 2.4, and those of earlier versions.
    {"NPY_DISABLE_CPU_FEATURES",
     "X86_V4 AVX512_ICL AVX512_SPR AVX512F AVX512CD AVX512_KNL AVX512_KNM AVX512_SKX AVX512_CLX "
     "AVX512_CNL"},
    {"ONEDNN_MAX_CPU_ISA", "AVX2"},
    {"OPENBLAS_CORETYPE", "Haswell"},
});

constexpr std::string_view start_with_exec =
    "call dist_init() first, or start the program with: distinit exec --mpi-program --portable --";

std::string kernels_path() { return weakly_canonical(own_folder() / "libdistinit_portable.so"); }

void refuse_portable(Findings& findings, std::string_view reason) {
  findings.errors.push_back(fmt::format("portable mode is not available: {}", reason));
}

/// glibc chooses its maths functions by FMA and AVX2 alone, unless GLIBC_TUNABLES hides those
/// features.
bool hides_fma_from_libm(std::string_view tunables) {
  return std::ranges::any_of(split(tunables, '-'), [](std::string_view feature) {
    const std::string_view name = feature.substr(0, feature.find_first_of(",:_"));
    return name == "AVX" || name == "AVX2" || name == "FMA";
  });
}

std::string preload_with_kernels(const Environment& inherited, Findings& findings) {
  const std::string path = kernels_path();
  if (access(path.c_str(), R_OK) != 0) {
    refuse_portable(findings, in_quotes(path) + " is missing; install distinit again");
  } else if (path.find_first_of(" :") != std::string::npos) {
    refuse_portable(findings, fmt::format("LD_PRELOAD cannot hold {}; install distinit in a folder "
                                          "without a blank or a colon in its path",
                                          in_quotes(path)));
  }
  std::string others = variable(inherited, "LD_PRELOAD").value_or("");
  if (others.find(path) != std::string::npos) return others;
  return others.empty() ? path : fmt::format("{}:{}", others, path);
}

/// OpenBLAS reads its variable as it is loaded, which for a C++ program is before main().
void switch_openblas(const SharedLibrary& library, std::string_view file, Findings& findings) {
  auto* const kernels = library.find<const char*()>("gotoblas_corename");
  auto* const reset_kernels = library.find<void()>("gotoblas_dynamic_quit");
  auto* const choose_kernels = library.find<void()>("gotoblas_dynamic_init");
  auto* const name = kernels ? kernels : library.find<const char*()>("openblas_get_corename");
  if (name == nullptr || lower_case(name()) == "haswell") return;
  if (reset_kernels != nullptr && choose_kernels != nullptr) {
    reset_kernels();
    choose_kernels();
  }
  if (lower_case(name()) == "haswell") return;
  refuse_portable(findings,
                  fmt::format("{} still uses its kernels for {}; use an OpenBLAS that was "
                              "built with DYNAMIC_ARCH, and {} ...",
                              file, name(), start_with_exec));
}

void switch_mkl(const SharedLibrary& library, Findings& findings) {
  constexpr int branch = 1;      // MKL_CBWR_BRANCH
  constexpr int compatible = 3;  // MKL_CBWR_COMPATIBLE
  // PyTorch's copy of MKL exports only the internal names.
  for (const auto& [get, set] :
       {std::pair{"MKL_CBWR_Get", "MKL_CBWR_Set"}, {"mkl_serv_cbwr_get", "mkl_serv_cbwr_set"}}) {
    if (library.find<int(int)>(get) == nullptr) continue;
    if (library.call(get, branch) == compatible || library.call(set, compatible) == 0) return;
    return refuse_portable(
        findings, fmt::format("MKL has chosen its kernels already; {} ...", start_with_exec));
  }
}

/// Asking makes LibTorch's choice of kernels final. Before version 2.1, only show_config() reports
/// it.
bool libtorch_uses_avx2(const SharedLibrary& library) {
  if (auto* const ask = library.find<std::string()>("_ZN2at18get_cpu_capabilityB5cxx11Ev"))
    return ask() == "AVX2";
  auto* const ask = library.find<std::string()>("_ZN2at11show_configB5cxx11Ev");
  return ask != nullptr && ask().find("CPU capability usage: AVX2") != std::string::npos;
}

void check_libtorch(const SharedLibrary& library, const std::string& file,
                    const RedirectedCalls& redirected, Findings& findings) {
  if (!redirected.contains({file, "_ZNK2at7Context17userEnabledMkldnnEv"})) {
    refuse_portable(findings, fmt::format("{} was linked so that its calls cannot be redirected; "
                                          "use a build from PyTorch's makers or from Debian",
                                          file));
  } else if (!libtorch_uses_avx2(library)) {
    refuse_portable(findings, fmt::format("LibTorch has chosen other kernels than those for AVX2, "
                                          "or lacks them or the C++11 ABI; {} ...",
                                          start_with_exec));
  }
}

void switch_loaded_libraries(const RedirectedCalls& redirected, Findings& findings) {
  for (const std::string& path : loaded_library_paths()) {
    std::error_code ignored;
    const std::string file = std::filesystem::path(path).filename();
    const auto library = [&] { return SharedLibrary::if_loaded(path.c_str()); };
    if (file.find("openblas") != std::string::npos) switch_openblas(library(), file, findings);
    if (file.starts_with("libmkl_rt.") || file.starts_with("libmkl_core.") ||
        file.starts_with("libtorch_cpu."))
      switch_mkl(library(), findings);
    if (file.starts_with("libtorch_cpu.")) check_libtorch(library(), file, redirected, findings);
    // Debian's BLIS is named libblas.so.3, in a folder whose name starts with "blis-".
    const auto real = std::filesystem::canonical(path, ignored);
    if (file.starts_with("libblis") || real.parent_path().filename().string().starts_with("blis-"))
      refuse_portable(findings,
                      file + " is BLIS, whose kernels cannot be chosen; use OpenBLAS or MKL");
  }
}

}  // namespace

Environment portable_variables(const Environment& inherited, Findings& findings) {
  if (!has_avx2_and_fma()) {
    refuse_portable(findings, fmt::format("it needs an x86-64 CPU with AVX2 and FMA, and this is "
                                          "{}; use other hosts, or turn the option off",
                                          cpu_kind()));
    return {};
  }
  const auto refuse_variable = [&](const char* name) {
    refuse_portable(findings, fmt::format("{} is set to {}; unset it", name,
                                          in_quotes(*variable(inherited, name))));
  };
  if (variable(inherited, "NPY_ENABLE_CPU_FEATURES")) refuse_variable("NPY_ENABLE_CPU_FEATURES");
  if (hides_fma_from_libm(variable(inherited, "GLIBC_TUNABLES").value_or("")))
    refuse_variable("GLIBC_TUNABLES");

  Environment variables{{"LD_PRELOAD", preload_with_kernels(inherited, findings)}};
  for (const auto& [name, value] : kernel_choices) {
    const auto given = variable(inherited, name);
    if (given && lower_case(*given) != lower_case(value)) refuse_variable(name);
    variables[name] = value;
  }
  std::erase_if(variables, [&](const auto& entry) {
    return raw_variable(inherited, entry.first) == entry.second;
  });
  return variables;
}

void make_process_portable(Findings& findings) try {
  Findings variable_findings;
  const Environment variables = portable_variables(read_environment(), variable_findings);
  findings.add(variable_findings);
  if (!variable_findings.errors.empty()) return;
  for (const auto& [name, value] : variables) write_variable(name, value);
  switch_loaded_libraries(interpose_library(kernels_path()), findings);
} catch (const Error& error) {
  refuse_portable(findings, error.what());
}

}  // namespace distinit::detail
