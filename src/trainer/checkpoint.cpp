// Saves and loads the checkpoints of distinit-train. A checkpoint is a safetensors file with the
// weights and the optimizer's state. Its metadata holds the step, the settings and a checksum.

#include "checkpoint.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <distinit/error.hpp>
#include <distinit/log.hpp>
#include <iostream>
#include <optional>
#include <vector>

#include "files.hpp"
#include "safetensors.hpp"
#include "support/text.hpp"

namespace trainer {
namespace {

constexpr const char* version_key = "distinit-train";
constexpr const char* format_version = "1";
/// The manifest's entries are in the file's metadata, with this before their names.
constexpr std::string_view manifest_prefix = "manifest.";

std::optional<at::ScalarType> float_type(const std::string& dtype) {
  if (dtype == "F32") return at::kFloat;
  if (dtype == "F64") return at::kDouble;
  if (dtype == "F16") return at::kHalf;
  if (dtype == "BF16") return at::kBFloat16;
  return std::nullopt;
}

/// An open safetensors file.
class StoredTensors {
 public:
  explicit StoredTensors(const std::string& path)
      : path_(path),
        file_(open_for_reading(path)),
        header_(safetensors::read_header(file_, path)) {}

  [[nodiscard]] const safetensors::Header& header() const { return header_; }

  /// Empty if there is no such key.
  [[nodiscard]] std::string metadata_value(const std::string& key) const {
    return header_.metadata.contains(key) ? header_.metadata.at(key) : "";
  }

  /// Empty for a checkpoint of release 0.2 or older.
  [[nodiscard]] distinit::detail::Manifest manifest() const {
    distinit::detail::Manifest manifest;
    for (const auto& [key, value] : header_.metadata) {
      if (key.starts_with(manifest_prefix)) manifest[key.substr(manifest_prefix.size())] = value;
    }
    return manifest;
  }

  /// Fills `target` from the tensor of the same name. Returns the reason if that does not fit.
  [[nodiscard]] std::optional<std::string> load(const distinit::torch::NamedTensor& target) {
    const auto entry = std::ranges::find(header_.tensors, target.name, &safetensors::Entry::name);
    if (entry == header_.tensors.end()) return "it is not in the file";
    if (!target.tensor.sizes().equals(entry->shape)) {
      return c10::str("it is ", at::IntArrayRef(entry->shape), " in the file and ",
                      target.tensor.sizes(), " in the model");
    }
    const std::optional<at::ScalarType> type = float_type(entry->dtype);
    if (!type) return "it has the type " + entry->dtype;

    const at::Tensor stored = at::empty(entry->shape, *type);
    safetensors::read_tensor(file_, path_, *entry,
                             {static_cast<std::byte*>(stored.data_ptr()), stored.nbytes()});
    target.tensor.detach().copy_(stored);
    return std::nullopt;
  }

 private:
  std::string path_;
  std::ifstream file_;
  safetensors::Header header_;
};

/// The checksum covers the step too, since a run would resume from a wrong step without any error.
std::string checksum(std::span<const distinit::TensorView> tensors, std::int64_t step) {
  std::vector<distinit::TensorView> parts(tensors.begin(), tensors.end());
  parts.push_back(distinit::view_of("step", std::span(&step, 1)));
  return distinit::fingerprint(parts).hex();
}

[[noreturn]] void refuse_file(const std::string& path, const auto&... reason) {
  throw distinit::Error(distinit::ErrorKind::input, c10::str("'", path, "' ", reason...));
}

[[noreturn]] void refuse_damaged(const std::string& path, const std::string& problem) {
  refuse_file(path, "is damaged: ", problem, "; resume from another copy");
}

}  // namespace

distinit::torch::NamedTensors RunState::tensors() const {
  distinit::torch::NamedTensors all = weights;
  all.insert(all.end(), optimizer.begin(), optimizer.end());
  return all;
}

void save_checkpoint(const std::string& path, const RunState& state, std::int64_t step) {
  const distinit::torch::HostTensors tensors(state.tensors());
  safetensors::Metadata metadata = state.recipe;
  metadata.insert({{version_key, format_version},
                   {"step", std::to_string(step)},
                   {"vocabulary", state.vocabulary},
                   {"checksum", checksum(tensors.views(), step)}});
  distinit::detail::Manifest manifest = state.manifest;
  manifest["weights"] = distinit::torch::fingerprint(state.weights).hex();
  for (const auto& [name, value] : manifest) metadata[std::string(manifest_prefix) + name] = value;
  const std::string header = safetensors::encode_header(metadata, tensors.views());

  ReplacementFile file(path);
  file.write(std::as_bytes(std::span(header)));
  for (const distinit::TensorView& tensor : tensors.views()) file.write(tensor.data);
  file.commit();
}

std::int64_t load_checkpoint(const std::string& path, const RunState& state) {
  StoredTensors stored(path);
  const std::string version = stored.metadata_value(version_key);
  if (version.empty()) {
    refuse_file(path, "is not a checkpoint of distinit-train; --init-from takes its weights");
  }
  if (version != format_version) {
    refuse_file(path, "has format ", version, ", and this release reads format ", format_version,
                "; use a newer one");
  }
  require_same(state.recipe, stored.header().metadata, "the checkpoint '" + path + "'");

  for (const distinit::torch::NamedTensor& target : state.tensors()) {
    if (const auto mismatch = stored.load(target)) {
      refuse_damaged(path, c10::str("it needs '", target.name, "', but ", *mismatch));
    }
  }
  const std::int64_t step =
      distinit::detail::parse_number<std::int64_t>(stored.metadata_value("step")).value_or(-1);
  if (step < 0 || stored.metadata_value("checksum") !=
                      checksum(distinit::torch::HostTensors(state.tensors()).views(), step)) {
    refuse_damaged(path, "its checksum does not match");
  }
  return step;
}

void require_same_manifest(const distinit::Group& group, const std::string& path,
                           const RunState& state) {
  const distinit::detail::Manifest saved = StoredTensors(path).manifest();
  if (!saved.empty()) distinit::detail::require_same_settings(group, saved, state.manifest, path);
}

void load_fitting_weights(const std::string& path, const RunState& state) {
  StoredTensors stored(path);
  std::size_t loaded = 0;
  std::string others;
  for (const distinit::torch::NamedTensor& target : state.weights) {
    if (const auto mismatch = stored.load(target)) {
      others += c10::str("  not loaded: ", target.name, " (", *mismatch, ")\n");
    } else {
      ++loaded;
    }
  }
  if (loaded == 0) {
    refuse_file(path, "has no tensor whose name and shape fit the model ", state.recipe.at("model"),
                "; check --model");
  }
  for (const safetensors::Entry& entry : stored.header().tensors) {
    const auto is_entry = [&](const auto& weight) { return weight.name == entry.name; };
    if (std::ranges::none_of(state.weights, is_entry) && !entry.name.starts_with("adamw.")) {
      others += "  not loaded: " + entry.name + " (it is not in the model)\n";
    }
  }
  std::cerr << c10::str("loaded ", loaded, " of the model's ", state.weights.size(),
                        " tensors from '", path, "'\n", others);

  const std::string vocabulary = stored.metadata_value("vocabulary");
  if (!vocabulary.empty() && vocabulary != state.vocabulary) {
    distinit::log(distinit::LogLevel::warn,
                  c10::str("'", path,
                           "' was trained with another vocabulary, so its word embeddings now "
                           "stand for other words"));
  }
}

}  // namespace trainer
