#pragma once

#include <cstdint>
#include <distinit/torch/tensors.hpp>
#include <string>

#include "recipe.hpp"
#include "step/manifest.hpp"

// Nothing here communicates: rank 0 calls these, and only its host needs the files.

namespace trainer {

/// All of a run but its step. There is no generator to save: every draw follows from the seed.
struct RunState {
  Recipe recipe;
  distinit::detail::Manifest manifest{};
  std::string vocabulary;
  distinit::torch::NamedTensors weights;
  distinit::torch::NamedTensors optimizer;

  [[nodiscard]] distinit::torch::NamedTensors tensors() const;
};

/// Replaces `path` atomically. The bytes depend on the arguments alone.
void save_checkpoint(const std::string& path, const RunState& state, std::int64_t step);

/// Fills the tensors of `state` and returns the checkpoint's step. Throws if the file is damaged,
/// foreign, or of another recipe.
[[nodiscard]] std::int64_t load_checkpoint(const std::string& path, const RunState& state);

/// Refuses a checkpoint whose manifest differs from that of `state`.
void require_same_manifest(const distinit::Group& group, const std::string& path,
                           const RunState& state);

/// Fills the weights for which a safetensors file has floats of that name and shape, and lists the
/// others on stderr. Throws if the file is damaged or none fits.
void load_fitting_weights(const std::string& path, const RunState& state);

}  // namespace trainer
