// Reduces one slice of every member's staging buffer, and writes the result to all of them.
// Compiled at run time with FORMAT and OP defined. The rules are those of the host's kernels.

enum class Op { sum_, mean_, prod_, min_, max_, and_, or_, xor_ };

template <class T>
struct Complex {
  T real, imag;
};

// cupy compiles with subnormal floats flushed to zero. Instructions written out keep them.
#define FLOAT_INSTRUCTION(name, instruction)                         \
  __device__ float name(float a, float b) {                          \
    float result;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                   \
  }
FLOAT_INSTRUCTION(add, "add.rn.f32")
FLOAT_INSTRUCTION(multiply, "mul.rn.f32")
FLOAT_INSTRUCTION(divide, "div.rn.f32")
FLOAT_INSTRUCTION(subtract, "sub.rn.f32")
__device__ bool less(float a, float b) {
  int result;
  asm("set.lt.s32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
  return result;
}

__device__ double add(double a, double b) { return a + b; }
__device__ double multiply(double a, double b) { return a * b; }
__device__ double divide(double a, double b) { return a / b; }
__device__ double subtract(double a, double b) { return a - b; }

// Integers wrap.
template <class T>
__device__ T add(T a, T b) {
  return (unsigned long long)a + (unsigned long long)b;
}
template <class T>
__device__ T multiply(T a, T b) {
  return (unsigned long long)a * (unsigned long long)b;
}
template <class T>
__device__ bool less(T a, T b) {
  return a < b;
}
template <class T>
__device__ bool is_nan(T a) {
  return a != a;
}
template <class T>
__device__ T mean_of(T sum, int members) {
  return divide(sum, T(members));
}

template <class T>
__device__ Complex<T> add(Complex<T> a, Complex<T> b) {
  return {add(a.real, b.real), add(a.imag, b.imag)};
}
template <class T>
__device__ Complex<T> multiply(Complex<T> a, Complex<T> b) {
  return {subtract(multiply(a.real, b.real), multiply(a.imag, b.imag)),
          add(multiply(a.real, b.imag), multiply(a.imag, b.real))};
}
template <class T>
__device__ bool is_nan(Complex<T> a) {
  return is_nan(a.real) || is_nan(a.imag);
}
template <class T>
__device__ bool less(Complex<T> a, Complex<T> b) {
  return !is_nan(b) && (less(a.real, b.real) || (!less(b.real, a.real) && less(a.imag, b.imag)));
}
template <class T>
__device__ Complex<T> mean_of(Complex<T> sum, int members) {
  return {mean_of(sum.real, members), mean_of(sum.imag, members)};
}

template <class T>
struct Plain {
  using Stored = T;
  static __device__ T widen(T value) { return value; }
  static __device__ T narrow(T value) { return value; }
};

struct Boolean : Plain<unsigned char> {
  static __device__ unsigned char widen(unsigned char value) { return value != 0; }
};

struct Float16 {
  using Stored = unsigned short;
  static __device__ float widen(Stored bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static __device__ Stored narrow(float value) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct Bfloat16 {
  using Stored = unsigned short;
  static __device__ float widen(Stored bits) { return __uint_as_float(unsigned(bits) << 16); }
  static __device__ Stored narrow(float value) {
    const unsigned bits = __float_as_uint(value);
    return (is_nan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// `a` stands for `merged` members, and `b` for one more.
template <Op op, bool running_mean, class T>
__device__ T merge(T a, T b, int merged) {
  if constexpr (running_mean) {
    const float total = merged + 1;
    return add(multiply(a, divide(float(merged), total)), multiply(b, divide(1.f, total)));
  } else if constexpr (op == Op::sum_ || op == Op::mean_) {
    return add(a, b);
  } else if constexpr (op == Op::prod_) {
    return multiply(a, b);
  } else if constexpr (op == Op::min_) {
    return is_nan(a) || less(a, b) ? a : b;
  } else if constexpr (op == Op::max_) {
    return is_nan(a) || (!is_nan(b) && less(b, a)) ? a : b;
  } else {
    return op == Op::and_ ? a & b : op == Op::or_ ? a | b : a ^ b;
  }
}

template <class Format>
struct alignas(16) Vector {
  static constexpr int kItems = 16 / sizeof(typename Format::Stored);
  typename Format::Stored items[kItems];
};

template <class Format, Op op>
__device__ void reduce_vector(Vector<Format>* const* buffers, int members, int at) {
  constexpr bool running_mean = op == Op::mean_ && sizeof(typename Format::Stored) == 2;
  Vector<Format> result = buffers[0][at];
  for (int member = 1; member < members; ++member) {
    const Vector<Format> next = buffers[member][at];
    for (int i = 0; i < next.kItems; ++i) {
      result.items[i] = Format::narrow(merge<op, running_mean>(
          Format::widen(result.items[i]), Format::widen(next.items[i]), member));
    }
  }
  if constexpr (op == Op::mean_ && !running_mean) {
    for (auto& item : result.items) item = mean_of(item, members);
  }
  for (int member = 0; member < members; ++member) buffers[member][at] = result;
}

extern "C" __global__ void reduce(Vector<FORMAT>* const* buffers, int members, int first,
                                  int last) {
  const int at = first + blockIdx.x * blockDim.x + threadIdx.x;
  if (at < last) reduce_vector<FORMAT, OP>(buffers, members, at);
}
