// CUDA's math library and numeric intrinsics, on the host's libm.
#pragma once

// Declares name(double), namef(float) and the overload name(float).
#define STAND_IN_UNARY(name)          \
  extern "C" double name(double);     \
  extern "C" float name##f(float);    \
  inline float name(float x) { return name##f(x); }

#define STAND_IN_BINARY(name)                                          \
  extern "C" double name(double, double);                              \
  extern "C" float name##f(float, float);                              \
  inline float name(float x, float y) { return name##f(x, y); }        \
  template <class X, class Y>                                          \
  double name(X x, Y y) { return name(double(x), double(y)); }

STAND_IN_UNARY(exp) STAND_IN_UNARY(exp2) STAND_IN_UNARY(exp10) STAND_IN_UNARY(expm1)
STAND_IN_UNARY(log) STAND_IN_UNARY(log2) STAND_IN_UNARY(log10) STAND_IN_UNARY(log1p)
STAND_IN_UNARY(sin) STAND_IN_UNARY(cos) STAND_IN_UNARY(tan)
STAND_IN_UNARY(asin) STAND_IN_UNARY(acos) STAND_IN_UNARY(atan)
STAND_IN_UNARY(sinh) STAND_IN_UNARY(cosh) STAND_IN_UNARY(tanh)
STAND_IN_UNARY(asinh) STAND_IN_UNARY(acosh) STAND_IN_UNARY(atanh)
STAND_IN_UNARY(erf) STAND_IN_UNARY(erfc) STAND_IN_UNARY(lgamma) STAND_IN_UNARY(tgamma)
STAND_IN_UNARY(sqrt) STAND_IN_UNARY(cbrt) STAND_IN_UNARY(fabs)
STAND_IN_UNARY(floor) STAND_IN_UNARY(ceil) STAND_IN_UNARY(trunc)
STAND_IN_UNARY(round) STAND_IN_UNARY(rint) STAND_IN_UNARY(nearbyint)

STAND_IN_BINARY(pow) STAND_IN_BINARY(atan2) STAND_IN_BINARY(hypot)
STAND_IN_BINARY(fmin) STAND_IN_BINARY(fmax) STAND_IN_BINARY(fdim)
STAND_IN_BINARY(fmod) STAND_IN_BINARY(remainder)
STAND_IN_BINARY(copysign) STAND_IN_BINARY(nextafter)

extern "C" {
double fma(double, double, double);
float fmaf(float, float, float);
double ldexp(double, int);
float ldexpf(float, int);
double frexp(double, int*);
float frexpf(float, int*);
void sincos(double, double*, double*);
void sincosf(float, float*, float*);
double nan(const char*);
float nanf(const char*);
int abs(int);
long long llabs(long long);
}

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double normcdf(double x) { return erfc(-x * sqrt(0.5)) / 2; }
inline float normcdff(float x) { return normcdf(x); }

inline long abs(long x) { return __builtin_labs(x); }
inline long long abs(long long x) { return llabs(x); }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }

template <class T> bool isnan(T x) { return __builtin_isnan(double(x)); }
template <class T> bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> bool signbit(T x) { return __builtin_signbit(double(x)); }

// Like fmin and fmax, these prefer a number to a NaN.
template <class X, class Y>
auto min(X x, Y y) -> decltype(x + y) { return y < x || x != x ? y : x; }

template <class X, class Y>
auto max(X x, Y y) -> decltype(x + y) { return y > x || x != x ? y : x; }

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dmul_rn(double x, double y) { return x * y; }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
