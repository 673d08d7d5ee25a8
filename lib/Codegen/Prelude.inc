// What every generated kernel needs, on both targets. It includes nothing, because
// NVRTC comes with no headers.

#ifdef __CUDA_ARCH__
#define QUIP_FUNCTION __device__ __forceinline__
#else
#define QUIP_FUNCTION inline __attribute__((always_inline))
#endif

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned int u32;
typedef unsigned long long u64;

// Narrow floats exist only in memory. A register holds one as the float it equals.
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
struct e4m3 { unsigned char bits; };

#ifdef __CUDA_ARCH__
QUIP_FUNCTION float floatOfBits(u32 bits) { return __uint_as_float(bits); }
QUIP_FUNCTION double doubleOfBits(u64 bits) { return __longlong_as_double(bits); }
QUIP_FUNCTION u32 bitsOfFloat(float x) { return __float_as_uint(x); }
QUIP_FUNCTION float roundToBf16(float x) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(x));
  return floatOfBits(bits);
}
QUIP_FUNCTION float unpack(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
QUIP_FUNCTION void pack(f16 &place, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(place.bits) : "f"(x)); }
#else
QUIP_FUNCTION float floatOfBits(u32 bits) { return __builtin_bit_cast(float, bits); }
QUIP_FUNCTION double doubleOfBits(u64 bits) { return __builtin_bit_cast(double, bits); }
QUIP_FUNCTION u32 bitsOfFloat(float x) { return __builtin_bit_cast(u32, x); }
QUIP_FUNCTION float roundToBf16(float x) {
  u32 bits = bitsOfFloat(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return floatOfBits((x != x ? 0x7fc00000 : rounded) & 0xffff0000);
}
QUIP_FUNCTION float unpack(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }
QUIP_FUNCTION void pack(f16 &place, float x) { place.bits = __builtin_bit_cast(unsigned short, _Float16(x)); }
#endif

QUIP_FUNCTION float roundToF16(float x) {
  f16 rounded;
  pack(rounded, x);
  return unpack(rounded);
}
QUIP_FUNCTION float unpack(bf16 x) { return floatOfBits(u32(x.bits) << 16); }
QUIP_FUNCTION void pack(bf16 &place, float rounded) { place.bits = bitsOfFloat(rounded) >> 16; }

// Rounding to e4m3 stops at its largest number, 448, and keeps NaN.
#if __CUDA_ARCH__ >= 890
QUIP_FUNCTION u32 roundPair(e4m3, float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
  return bits;
}
QUIP_FUNCTION void pack(e4m3 &place, float x) { place.bits = roundPair(e4m3(), x, 0); }
QUIP_FUNCTION float unpack(e4m3, u32 pair, bool high) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)pair));
  return unpack(f16{(unsigned short)(high ? halves >> 16 : halves)});
}
QUIP_FUNCTION float unpack(e4m3 x) { return unpack(e4m3(), x.bits, false); }
#else
QUIP_FUNCTION void pack(e4m3 &place, float x) {
  u32 size = bitsOfFloat(x) & 0x7fffffff, normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
  // Beside 2^14, an f32 has the spacing of e4m3's subnormal numbers.
  u32 subnormal = bitsOfFloat(floatOfBits(size) + 16384) & 15;
  place.bits = bitsOfFloat(x) >> 24 & 128 | (size > 0x7f800000 ? 127 : size < 121 << 23 ? subnormal : normal < 126 ? normal : 126);
}
QUIP_FUNCTION u32 roundPair(e4m3, float low, float high) {
  e4m3 pair[2];
  pack(pair[0], low);
  pack(pair[1], high);
  return pair[0].bits | pair[1].bits << 8;
}
QUIP_FUNCTION float unpack(e4m3 x) {
  u32 size = x.bits & 127;
  u32 wide = size == 127 ? 0x7fc00000 : size < 8 ? bitsOfFloat(int(size) / 512.0f) : (size + (120 << 3)) << 20;
  return floatOfBits(wide | u32(x.bits & 128) << 24);
}
QUIP_FUNCTION float unpack(e4m3, u32 pair, bool high) { return unpack(e4m3{(unsigned char)(high ? pair >> 8 : pair)}); }
#endif
QUIP_FUNCTION float roundToE4m3(float x) {
  e4m3 rounded;
  pack(rounded, x);
  return unpack(rounded);
}

template <typename T> QUIP_FUNCTION T unpack(T x) { return x; }
template <typename T, typename U> QUIP_FUNCTION void pack(T &place, U x) { place = T(x); }

// What 32 bits cannot hold becomes a number that no position is.
QUIP_FUNCTION i32 asPosition(i64 number) { return i32(number) == number ? i32(number) : i32(1u << 31); }

// Four aligned bytes, the first of them lowest.
QUIP_FUNCTION u32 loadWord(const i8 *bytes) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const u32 *>(bytes);
#else
  u32 word;
  __builtin_memcpy(&word, bytes, sizeof(word));
  return word;
#endif
}

// Each is `shift` plus half of its nibble minus 8. The even lanes have the low four nibbles.
// In the mantissa of a power of two, a nibble needs no conversion.
template <typename Values> QUIP_FUNCTION void setNibbles(Values &values, u32 nibbles, float shift) {
  for (int lane = 0; lane < 8; ++lane) {
    const int place = lane / 2 * 4 + 4;
    const u32 power = u32(149 - place) << 23, half = lane % 2 ? nibbles >> 12 : nibbles << 4;
    values[lane] = floatOfBits(half & 15u << place | power) - (floatOfBits(power) + 4 - shift);
  }
}

// Each is `scale` times the one of 16 levels that its nibble names.
template <bool IsHighFirst, typename Values, typename Real>
QUIP_FUNCTION void setLevels(Values &values, const float *levels, u32 nibbles, Real scale) {
  for (int lane = 0; lane < 8; ++lane)
    values[lane] = levels[nibbles >> (lane ^ IsHighFirst) * 4 & 15] * scale;
}

namespace math {
#ifdef __CUDA_ARCH__
#define QUIP_LIBM(name) ::name
// Squaring reaches the subnormal numbers, which the instruction alone flushes to zero.
QUIP_FUNCTION float exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 0.72134752f));
  return x * x;
}
QUIP_FUNCTION float rsqrt(float x) { return rsqrtf(x); }
QUIP_FUNCTION float fma(float x, float y, float z) { return __fmaf_rn(x, y, z); }
QUIP_FUNCTION float roughDivide(float x, float y) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
}
#else
#define QUIP_LIBM(name) __builtin_##name
QUIP_FUNCTION float exp(float x) { return __builtin_expf(x); }
QUIP_FUNCTION float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
QUIP_FUNCTION float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
QUIP_FUNCTION float roughDivide(float x, float y) { return x / y; }
#endif
#define QUIP_UNARY(name, libm) \
  QUIP_FUNCTION float name(float x) { return QUIP_LIBM(libm##f)(x); } \
  QUIP_FUNCTION double name(double x) { return QUIP_LIBM(libm)(x); }
QUIP_UNARY(absf, fabs) QUIP_UNARY(floor, floor) QUIP_UNARY(expm1, expm1) QUIP_UNARY(log, log)
QUIP_UNARY(log1p, log1p) QUIP_UNARY(sqrt, sqrt) QUIP_UNARY(sin, sin) QUIP_UNARY(cos, cos)
QUIP_UNARY(tanh, tanh) QUIP_UNARY(erf, erf)
QUIP_FUNCTION double exp(double x) { return QUIP_LIBM(exp)(x); }
QUIP_FUNCTION double rsqrt(double x) { return 1 / sqrt(x); }
QUIP_FUNCTION double roughDivide(double x, double y) { return x / y; }
QUIP_FUNCTION float atan2(float y, float x) { return QUIP_LIBM(atan2f)(y, x); }
QUIP_FUNCTION double atan2(double y, double x) { return QUIP_LIBM(atan2)(y, x); }
QUIP_FUNCTION float powf(float x, float y) { return QUIP_LIBM(powf)(x, y); }
QUIP_FUNCTION double powf(double x, double y) { return QUIP_LIBM(pow)(x, y); }
QUIP_FUNCTION i64 absi(i64 x) { return x < 0 ? i64(-u64(x)) : x; }
// No value may trap: both sides of a select are computed.
QUIP_FUNCTION i64 divide(i64 x, i64 y) { return y == 0 ? 0 : y == -1 ? i64(-u64(x)) : x / y; }
} // namespace math

// NaN wins a Max or a Min.
struct Sum { template <typename T> static QUIP_FUNCTION T of(T x, T y) { return x + y; } };
struct Max { template <typename T> static QUIP_FUNCTION T of(T x, T y) { return x > y || x != x ? x : y; } };
struct Min { template <typename T> static QUIP_FUNCTION T of(T x, T y) { return x < y || x != x ? x : y; } };
#ifdef __CUDA_ARCH__
template <> QUIP_FUNCTION float Max::of(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif
