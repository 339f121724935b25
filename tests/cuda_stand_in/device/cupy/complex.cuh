// Shadows CuPy's header, which is slow to parse, with the little that its real kernels mention.
#pragma once

namespace thrust {

template <class T>
struct complex {
  T real_part, imaginary_part;
};

template <class T>
T norm(const complex<T>& z) {
  return z.real_part * z.real_part + z.imaginary_part * z.imaginary_part;
}

}  // namespace thrust

using thrust::complex;
