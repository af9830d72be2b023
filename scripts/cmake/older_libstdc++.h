/* scripts/wheel includes this in every file. GCC 12 gave std::condition_variable::wait a new
   version, in which a waiting thread can be cancelled. Ours never are, so the old one will do. */
__asm__(".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
        "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");
