#include "gate.h"

#include <pthread.h>

#include <cstdlib>

namespace stand_in {
namespace {

std::optional<int> visible_devices;  // known once CUDA has started
bool is_forked_child = false;

// As in CUDA, the list ends at its first entry that is not a device.
int count_visible_devices() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return settings.n_devices;
  int n_visible = 0;
  while (n_visible < settings.n_devices) {
    char* end;
    const long device = strtol(list, &end, 10);
    if (end == list || device < 0 || device >= settings.n_devices) break;
    n_visible += 1;
    list = end + (*end == ',');
  }
  return n_visible;
}

void before_fork() { driver_mutex.lock(); }
void after_fork_in_parent() { driver_mutex.unlock(); }
void after_fork_in_child() {
  is_forked_child = visible_devices.has_value();
  driver_mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

void require_started() {
  require(settings.has_driver, cudaErrorInsufficientDriver);
  require(!is_forked_child, cudaErrorInitializationError);
  if (!visible_devices) visible_devices = count_visible_devices();
  require(*visible_devices > 0, cudaErrorNoDevice);
}

int n_visible_devices() { return visible_devices.value_or(0); }

}  // namespace stand_in
