// CUDA's type headers include this file, which ships with nvcc and not with the runtime wheel.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
