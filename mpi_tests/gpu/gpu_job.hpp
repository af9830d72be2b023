#pragma once

#include <cstring>
#include <vector>

#include "device/plan_runner.hpp"
#include "gpu/device_array.hpp"
#include "support/job.hpp"
#include "support/serial_reference.hpp"

// What the tests of the job's GPUs share.

namespace distinit::test {

/// One that keeps no order with the default stream.
class Stream {
 public:
  Stream() {
    cuda::bind_thread(job());
    if (!job().gpus().empty()) must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  operator cudaStream_t() const { return stream_; }  // NOLINT(google-explicit-constructor)

 private:
  cudaStream_t stream_ = nullptr;
};

/// While it lives, small buffers make many pieces and buckets.
class SmallPieces {
 public:
  /// With `ranks_of_a_host`, plans take one machine for several hosts.
  explicit SmallPieces(int ranks_of_a_host = 0) : before_(tuning()) {
    tuning() = {.piece_bytes = 2048, .bucket_bytes = 1500};
    for (int rank = 0; ranks_of_a_host > 0 && rank < job().size(); ++rank)
      tuning().host_of.push_back(rank / ranks_of_a_host);
  }
  SmallPieces(const SmallPieces&) = delete;
  SmallPieces& operator=(const SmallPieces&) = delete;
  ~SmallPieces() { tuning() = before_; }

 private:
  static detail::device::Tuning& tuning() {
    return job().job().attachments.get<detail::device::Tuning>();
  }

  detail::device::Tuning before_;
};

/// Whether the job's GPUs are joined by NCCL. Collective.
inline bool has_nccl() {
  const cuda::TreeSum<float> sum(job(), 1, 0);
  return detail::device::route_of(detail::channel_of(job())).runner != nullptr;
}

template <class T>
std::span<T> as_values(std::span<std::byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

}  // namespace distinit::test
