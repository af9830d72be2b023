#pragma once

#include <cuda_runtime_api.h>

#include <distinit/cuda.hpp>
#include <span>
#include <stdexcept>
#include <vector>

namespace distinit::test {

inline void must(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

/// Values on the current device, or in host memory on a rank without a GPU.
template <class T>
class DeviceArray {
 public:
  /// The values arrive in the order of `stream`.
  DeviceArray(const Context& dist, std::vector<T> values, cudaStream_t stream = nullptr)
      : host_(std::move(values)), view_(host_), on_gpu_(!dist.gpus().empty() && !host_.empty()) {
    if (!on_gpu_) return;
    void* memory = nullptr;
    must(cudaMalloc(&memory, view_.size_bytes()));
    view_ = {static_cast<T*>(memory), host_.size()};
    write(host_, stream);
  }

  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  ~DeviceArray() {
    if (on_gpu_) cudaFree(view_.data());
  }

  [[nodiscard]] std::span<T> span() const { return view_; }

  void write(const std::vector<T>& values, cudaStream_t stream) {
    if (on_gpu_) {
      must(cudaMemcpyAsync(view_.data(), values.data(), view_.size_bytes(), cudaMemcpyDefault,
                           stream));
    } else {
      std::copy(values.begin(), values.end(), view_.begin());
    }
  }

  [[nodiscard]] const std::vector<T>& read(cudaStream_t stream = nullptr) {
    if (on_gpu_) {
      must(cudaMemcpyAsync(host_.data(), view_.data(), view_.size_bytes(), cudaMemcpyDefault,
                           stream));
      must(cudaStreamSynchronize(stream));
    }
    return host_;
  }

 private:
  std::vector<T> host_;
  std::span<T> view_;
  bool on_gpu_;
};

}  // namespace distinit::test
