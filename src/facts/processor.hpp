#pragma once

#include <set>
#include <string>
#include <vector>

#include "facts/facts.hpp"
#include "facts/shared_library.hpp"
#include "support/environment.hpp"

// Describes this host and its CPUs, for planning threads and for explaining different bits.

namespace distinit::detail {

[[nodiscard]] CpuFacts read_cpu_facts(const Environment& environment);

/// The hardware threads that this process was given, ascending.
[[nodiscard]] std::vector<int> allowed_cpus();

/// Returns the hardware threads in the places of `library`'s OpenMP runtime. This starts that
/// runtime.
[[nodiscard]] std::set<int> openmp_place_cpus(const SharedLibrary& library);

/// Such as "AMD EPYC 7763 64-Core Processor".
[[nodiscard]] std::string processor_model();

/// The widest vector instructions, by which maths libraries pick their kernels: "x86-64 AVX2".
[[nodiscard]] std::string instruction_set();

/// Describes the features by which maths libraries choose their kernels and block sizes, such as
/// "AMD x86-64 AVX-512 BF16, 48 KiB L1, 1024 KiB L2". CPUs of one kind should give the same bits.
[[nodiscard]] std::string cpu_kind();

[[nodiscard]] bool has_avx2_and_fma();

[[nodiscard]] std::string host_name();

/// Identifies the running kernel, so it is equal in all containers of a machine. It is empty if it
/// cannot be read.
[[nodiscard]] std::string boot_id();

}  // namespace distinit::detail
