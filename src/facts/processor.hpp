#pragma once

#include <string>
#include <vector>

#include "facts/environment.hpp"
#include "facts/facts.hpp"

namespace distinit::detail {

[[nodiscard]] CpuFacts read_cpu_facts(const Environment& environment);

/// The hardware threads that this process was given, ascending.
[[nodiscard]] std::vector<int> allowed_cpus();

/// Such as "AMD EPYC 7763 64-Core Processor".
[[nodiscard]] std::string processor_model();

/// The widest vector instructions, by which maths libraries pick their kernels: "x86-64 AVX2".
[[nodiscard]] std::string instruction_set();

[[nodiscard]] std::string host_name();

}  // namespace distinit::detail
