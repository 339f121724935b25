// Turns signals into diagnoses: a CUDA error for a kernel, a last message for host code.
#pragma once

namespace stand_in {

// Puts our handlers in front. Call it again and again: faulthandler and others displace them.
void install_traps();

}  // namespace stand_in
