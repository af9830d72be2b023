#pragma once

namespace distinit::detail {

/// Installs handlers that shut the job down in order, however this rank ends: by exit(), by
/// MPI_Finalize() or by an uncaught exception.
void arrange_teardown();

/// Makes an uncaught exception end the process with a message and a status, and not with an abort.
/// `arrange_teardown` does so too, but the start under torchrun can fail before there is a job.
void report_uncaught_exceptions();

/// Does what the handler of exit() does, for a process that is about to end without it. Returns the
/// status to exit with, which is a failure if the job has failed.
[[nodiscard]] int end_job_at_exit(int status);

}  // namespace distinit::detail
