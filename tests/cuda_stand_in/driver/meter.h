// Counts what the memory accesses of kernels built with device/meter.h would ask of a GPU.
#pragma once

#include <cstddef>

namespace stand_in::meter {

// Whether launches are being recorded. Their threads must then run as fibers, warp by warp.
bool is_on();

void begin_launch(const char* name, long n_blocks);
void count_barrier();

// The lanes of the running warp have all stopped, so their requests are complete.
void settle_warp();

}  // namespace stand_in::meter
