// Reads the Python frames of all threads for the diagnostics thread, without a signal and without
// running Python code.
//
// Frames must not change while they are read, so the reader tries to take the GIL. If it cannot,
// another thread holds the GIL in native code, and the frames are not changing either. That is the
// usual state of a stuck rank, and only faulthandler can read frames without the GIL.

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <mutex>

#include "python/bindings.hpp"
#include "support/fork.hpp"
#include "support/helper_thread.hpp"
#include "support/immortal.hpp"
#include "support/pipe.hpp"
#include "watch/diagnostics_thread.hpp"

namespace distinit::python {
namespace {

using namespace std::chrono_literals;

constexpr auto time_to_get_gil = 250ms;
constexpr unsigned seconds_to_write_frames = 1;
/// Nothing reads the pipe until all frames have been written, so it must hold them all.
constexpr int frame_pipe_bytes = 1 << 20;
constexpr int idle_frame_pipe_bytes = 1 << 16;
/// faulthandler keeps its settings by signal number. Linux never raises this signal.
constexpr int faulthandler_key = SIGSTKFLT;

/// Calls faulthandler's signal handler as a plain function, and collects its output in a pipe.
class FrameReader {
 public:
  /// Registers faulthandler only to learn its handler's address, and restores the earlier handler.
  /// The caller must hold the GIL.
  void open() {
    if (output_.writing_end() < 0) return;
    struct sigaction earlier{};
    sigaction(faulthandler_key, nullptr, &earlier);
    nb::module_::import_("faulthandler").attr("register")(faulthandler_key, output_.writing_end());
    struct sigaction registered{};
    sigaction(faulthandler_key, &earlier, &registered);
    const std::scoped_lock lock(mutex_);
    write_frames_ = registered.sa_handler;
  }

  /// Must be called without the GIL, before the interpreter ends.
  void close() {
    // A forked child has none of the threads that this would wait for.
    if (detail::is_child_process()) return;
    const std::scoped_lock lock(mutex_);
    write_frames_ = nullptr;
    if (gil_holder_.valid()) gil_holder_.wait();
  }

  /// Returns faulthandler's output for all threads.
  std::string read() {
    const std::scoped_lock lock(mutex_);
    if (write_frames_ == nullptr) return "";
    // The GIL is released when this promise is destroyed.
    std::promise<void> is_written;
    hold_gil_until(is_written.get_future());
    output_.set_capacity(frame_pipe_bytes);
    write_frames_in_child();
    std::string frames = output_.drain();
    output_.set_capacity(idle_frame_pipe_bytes);
    return frames;
  }

 private:
  /// Taking the GIL has no time limit, so another thread takes it, and this one waits only briefly.
  void hold_gil_until(std::future<void> end) {
    if (gil_holder_.valid() && gil_holder_.wait_for(time_to_get_gil) != std::future_status::ready)
      return;
    std::promise<void> has_gil;
    const std::future<void> acquired = has_gil.get_future();
    gil_holder_ =
        detail::start_detached([has_gil = std::move(has_gil), end = std::move(end)]() mutable {
          const nb::gil_scoped_acquire gil;
          has_gil.set_value();
          end.wait();
        });
    acquired.wait_for(time_to_get_gil);
  }

  /// A thread that holds the GIL may return to Python at any moment, and faulthandler may then
  /// crash. So it runs in a child process, whose crash cannot harm the rank. The child comes from
  /// clone() because fork() would copy the page tables of a large process, run the libraries' fork
  /// handlers, and send the program a SIGCHLD.
  void write_frames_in_child() {
    alignas(64) static std::array<std::byte, std::size_t{256} << 10U> stack;
    const auto write = [](void* self) {
      sigset_t fatal;
      sigemptyset(&fatal);
      for (const int signal : {SIGSEGV, SIGBUS, SIGALRM}) {
        std::signal(signal, [](int /*signal*/) { _exit(1); });
        sigaddset(&fatal, signal);
      }
      sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
      alarm(seconds_to_write_frames);
      static_cast<FrameReader*>(self)->write_frames_(faulthandler_key);
      return 0;
    };
    const pid_t child =
        clone(write, std::to_address(stack.end()), CLONE_VM | CLONE_FILES | CLONE_VFORK, this);
    if (child > 0) waitpid(child, nullptr, __WCLONE);
  }

  std::mutex mutex_;
  detail::Pipe output_;
  void (*write_frames_)(int signal) = nullptr;
  std::future<void> gil_holder_;
};

void offer_python_frames() {
  detail::immortal<FrameReader>().open();
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { detail::immortal<FrameReader>().close(); }, WithoutGil()));
  detail::set_python_frame_reader([] { return detail::immortal<FrameReader>().read(); });
}

}  // namespace

void bind_stacks(nb::module_& module) { module.def("offer_python_frames", offer_python_frames); }

}  // namespace distinit::python
