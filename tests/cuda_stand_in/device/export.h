// Describes a kernel to the driver, from nothing but the kernel's own type.
#pragma once

namespace stand_in {

template <class T> constexpr Parameter::Kind kind_of = Parameter::value;
template <class T> constexpr Parameter::Kind kind_of<T*> = Parameter::pointer;
template <> constexpr Parameter::Kind kind_of<float*> = Parameter::float_output;
template <> constexpr Parameter::Kind kind_of<double*> = Parameter::double_output;

template <auto kernel, class = decltype(kernel)>
struct Signature;

template <auto kernel, class... Arguments>
struct Signature<kernel, void (*)(Arguments...)> {
  static constexpr Parameter parameters[] = {{sizeof(Arguments), kind_of<Arguments>}..., {}};

  template <int... positions>
  static void unpack(void* const* values) {
    kernel(*static_cast<Arguments*>(values[positions])...);
  }

  static constexpr auto run_thread = &unpack<__integer_pack(sizeof...(Arguments))...>;
};

constexpr unsigned max_threads(unsigned bound = 1024, unsigned = 0, unsigned = 0) { return bound; }

template <auto kernel>
constexpr Kernel describe(unsigned max_threads, bool cooperates, bool made_by_cupy) {
  return {Signature<kernel>::run_thread, Signature<kernel>::parameters, max_threads, cooperates,
          made_by_cupy};
}

}  // namespace stand_in

#define STAND_IN_EXPORT(name) \
  extern "C" __attribute__((visibility("default"))) const stand_in::Kernel stand_in_kernel_##name
