// Shadows CuPy's header, which is slow to parse. CuPy's kernels for real numbers only name these.
#pragma once

namespace thrust {
template <class T> struct complex;
}
using thrust::complex;

template <class T> T norm(const complex<T>&);
