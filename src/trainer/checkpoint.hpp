#pragma once

#include <cstdint>
#include <distinit/torch/tensors.hpp>
#include <string>

#include "recipe.hpp"
#include "step/manifest.hpp"

// Saves and loads the checkpoints of distinit-train. Nothing here communicates: rank 0 calls these
// functions, so only its host needs the files.

namespace trainer {

/// The state of a run, apart from its step number. The tensors are the live ones, and not copies.
/// No generator is saved, since every draw follows from the seed.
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

/// Fills the tensors of `state`, and returns the checkpoint's step. Throws if the file is damaged,
/// is from another program, or has another recipe.
[[nodiscard]] std::int64_t load_checkpoint(const std::string& path, const RunState& state);

/// Refuses a checkpoint whose manifest differs from that of `state`.
void require_same_manifest(const distinit::Group& group, const std::string& path,
                           const RunState& state);

/// Loads each weight for which a safetensors file has floats of that name and shape. It lists the
/// other weights on stderr. Throws if the file is damaged, or if no weight fits.
void load_fitting_weights(const std::string& path, const RunState& state);

}  // namespace trainer
