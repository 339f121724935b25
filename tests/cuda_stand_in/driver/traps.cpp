#include "traps.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <string_view>

#include "grid.h"
#include "memory.h"
#include "sanitizers.h"

namespace stand_in {
namespace {

struct sigaction displaced[NSIG];

// pytest redirects descriptor 2 to a file that nobody reads once the process has died.
const int original_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);

void last_words(std::string_view text) {
  [[maybe_unused]] auto ignored = write(original_stderr, text.data(), text.size());
}

void on_signal(int number, siginfo_t* info, void*) {
  if (inside_kernel()) {
    // -fsanitize=alignment is the only source of illegal instructions in a kernel.
    if (number == SIGILL) abandon_kernel(cudaErrorMisalignedAddress, "made a misaligned access");
    // A sanitizer names the source line, which is worth more than carrying on.
    if (!under_asan() && !under_tsan()) {
      abandon_kernel(cudaErrorIllegalAddress, "touched an address outside its device's memory");
    }
  } else if (number == SIGSEGV && arena_of(info->si_addr) >= 0) {
    last_words("CUDA stand-in: host code touched device memory; copy it to the host first\n");
  }
  // The displaced handler may pass the signal back to us, and then it must be fatal.
  sigaction(number, &displaced[number], nullptr);
  displaced[number] = {};
  if (info->si_code <= 0) raise(number);  // a true fault recurs by itself
}

}  // namespace

void install_traps() {
  struct sigaction ours = {};
  ours.sa_sigaction = on_signal;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  for (int number : {SIGSEGV, SIGILL}) {
    struct sigaction previous;
    sigaction(number, &ours, &previous);
    if (previous.sa_sigaction != on_signal) displaced[number] = previous;
  }
}

}  // namespace stand_in
