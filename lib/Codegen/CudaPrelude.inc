// Vectors and reductions for a block of Height x Width threads.

// A kernel may be launched while those before it still run.
QUIP_FUNCTION void awaitProducers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

QUIP_FUNCTION u32 roundPair(bf16, float low, float high) {
#ifdef __CUDA_ARCH__
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
#else
  return bitsOfFloat(roundToBf16(low)) >> 16 | bitsOfFloat(roundToBf16(high));
#endif
}

QUIP_FUNCTION u32 roundPair(f16, float low, float high) {
#ifdef __CUDA_ARCH__
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
#else
  f16 halves[2];
  pack(halves[0], low);
  pack(halves[1], high);
  return halves[0].bits | u32(halves[1].bits) << 16;
#endif
}

template <typename T> constexpr bool kIsHalf = false;
template <> constexpr bool kIsHalf<bf16> = true;
template <> constexpr bool kIsHalf<f16> = true;

QUIP_FUNCTION float unpack(bf16, u32 pair, bool high) { return floatOfBits(high ? pair & 0xffff0000 : pair << 16); }
QUIP_FUNCTION float unpack(f16, u32 pair, bool high) { return unpack(f16{(unsigned short)(high ? pair >> 16 : pair)}); }

// One byte of a float's bits.
template <int Place> struct ByteOf {
  float whole;

  QUIP_FUNCTION explicit operator i8() const { return bitsOfFloat(whole) >> 8 * Place; }
};

// Adjacent elements, which move 16 bytes at a time.
template <typename T, int Lanes, bool InPairs = kIsHalf<T> && (Lanes > 1)>
struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Vector {
  T lanes[Lanes];

  QUIP_FUNCTION auto operator[](int lane) const { return unpack(lanes[lane]); }
  template <typename U> QUIP_FUNCTION void round(const U (&values)[Lanes]) {
    if constexpr (kIsHalf<T>) {
      lanes[0].bits = roundPair(T(), values[0], 0);
    } else {
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane)
        pack(lanes[lane], values[lane]);
    }
  }
};

template <typename T, int Lanes> struct alignas(2 * Lanes) Vector<T, Lanes, true> {
  u32 pairs[Lanes / 2];

  QUIP_FUNCTION float operator[](int lane) const { return unpack(T(), pairs[lane / 2], lane % 2); }
  QUIP_FUNCTION void round(const float (&values)[Lanes]) {
#pragma unroll
    for (int pair = 0; pair < Lanes / 2; ++pair)
      pairs[pair] = roundPair(T(), values[2 * pair], values[2 * pair + 1]);
  }
};

template <int Lanes> struct alignas(Lanes) Quadruples {
  u32 words[Lanes / 4];

  QUIP_FUNCTION float operator[](int lane) const { return unpack(e4m3(), words[lane / 4] >> lane / 2 % 2 * 16, lane % 2); }
  QUIP_FUNCTION void round(const float (&values)[Lanes]) {
#pragma unroll
    for (int at = 0; at < Lanes; at += 4)
      words[at / 4] = roundPair(e4m3(), values[at], values[at + 1]) | roundPair(e4m3(), values[at + 2], values[at + 3]) << 16;
  }
};
template <> struct Vector<e4m3, 4> : Quadruples<4> {};
template <> struct Vector<e4m3, 8> : Quadruples<8> {};
template <> struct Vector<e4m3, 16> : Quadruples<16> {};

template <int Lanes> struct alignas(Lanes) PackedBytes {
  u32 words[Lanes / 4];

  QUIP_FUNCTION i8 operator[](int lane) const { return words[lane / 4] >> lane % 4 * 8; }
  template <typename U> QUIP_FUNCTION void round(const U (&values)[Lanes]) {
    gather<0>([&](int lane) { return u32(i8(values[lane])); });
  }
  template <int Place> QUIP_FUNCTION void round(const ByteOf<Place> (&bytes)[Lanes]) {
    gather<Place>([&](int lane) { return bitsOfFloat(bytes[lane].whole); });
  }
  // Two adjacent places share the first round.
  template <int Place, typename Source> QUIP_FUNCTION void gather(Source word) {
    const auto pair = [&](int lane) { return __byte_perm(word(lane), word(lane + 1), Place < 2 ? 0x5140 : 0x7362); };
#pragma unroll
    for (int at = 0; at < Lanes; at += 4)
      words[at / 4] = __byte_perm(pair(at), pair(at + 2), Place % 2 ? 0x7632 : 0x5410);
  }
};
template <> struct Vector<i8, 4> : PackedBytes<4> {};
template <> struct Vector<i8, 8> : PackedBytes<8> {};

template <typename T, int Lanes> QUIP_FUNCTION void load(Vector<T, Lanes> &vector, const T *address) {
  vector = *reinterpret_cast<const Vector<T, Lanes> *>(address);
}

// What a decoder sets, either lane by lane or two lanes at a time. With IsOfWarp, all of a warp do so together.
template <typename T, typename Real, bool IsOfWarp> struct Decoded {
  Real lanes[8];
  Vector<T, 8> vector;
  bool isPacked = false;

  QUIP_FUNCTION Real &operator[](int lane) { return lanes[lane]; }
  QUIP_FUNCTION const Vector<T, 8> &round() {
    if (!isPacked)
      vector.round(lanes);
    return vector;
  }
};

#ifdef __CUDA_ARCH__
// From 32 on, bf16 counts in quarters.
template <bool IsOfWarp> QUIP_FUNCTION void setNibbles(Decoded<bf16, float, IsOfWarp> &values, u32 nibbles, float shift) {
  const u32 offset = roundPair(bf16(), shift - 36, shift - 36);
#pragma unroll
  for (int pair = 0; pair < 4; ++pair)
    asm("{ .reg .b32 x; lop3.b32 x, %1, 0x001e001e, 0x42004200, 0xea; fma.rn.bf16x2 %0, x, %2, %3; }"
        : "=r"(values.vector.pairs[pair])
        : "r"(pair == 0 ? nibbles << 1 : nibbles >> (4 * pair - 1)), "r"(0x3f803f80), "r"(offset));
  values.isPacked = true;
}

// Each thread holds one level. A shuffle needs no address, and ignores all but five bits of its index.
template <bool IsHighFirst, typename T>
QUIP_FUNCTION void setLevels(Decoded<T, float, true> &values, const float *levels, u32 nibbles, float scale) {
  const float own = levels[threadIdx.x % 16];
#pragma unroll
  for (int lane = 0; lane < 8; ++lane)
    values[lane] = __shfl_sync(0xffffffff, own, nibbles >> (lane ^ IsHighFirst) * 4) * scale;
}
#endif

// The even or the odd elements of two adjacent vectors.
template <typename T, int Lanes, int Odd> struct EveryOther {
  Vector<T, Lanes> halves[2];

  QUIP_FUNCTION auto operator[](int lane) const { return halves[2 * lane / Lanes][2 * lane % Lanes + Odd]; }
};

template <typename T, int Lanes, int Odd> QUIP_FUNCTION void load(EveryOther<T, Lanes, Odd> &vector, const T *address) {
  load(vector.halves[0], address - Odd);
  load(vector.halves[1], address - Odd + Lanes);
}

QUIP_FUNCTION void prefetch(const void *address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Copies 16 bytes to shared memory in the background.
template <typename T> QUIP_FUNCTION void startCopy(T *target, const T *source) {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(u32(__cvta_generic_to_shared(target))), "l"(source) : "memory");
#else
  *reinterpret_cast<Vector<T, 8> *>(target) = *reinterpret_cast<const Vector<T, 8> *>(source);
#endif
}

QUIP_FUNCTION void endCopies() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Until only the copies before the last `pending` calls of endCopies may be under way. That must be a constant.
template <int Most = 7> QUIP_FUNCTION void awaitCopies(int pending) {
#ifdef __CUDA_ARCH__
  if (pending >= Most)
    asm volatile("cp.async.wait_group %0;" : : "n"(Most) : "memory");
  else if constexpr (Most > 0)
    awaitCopies<Most - 1>(pending);
#endif
}

// The assembler would put loads off to save registers, but not past a loop. This one ends at once.
QUIP_FUNCTION void issueLoads() {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred zero; .reg .u32 now; again: mov.u32 now, %clock; setp.eq.u32 zero, now, 0; @zero bra again; }"
               ::: "memory");
#endif
}

template <typename T, int Lanes> QUIP_FUNCTION void store(T *address, const Vector<T, Lanes> &vector) {
  *reinterpret_cast<Vector<T, Lanes> *>(address) = vector;
}

template <typename T, typename U, int Lanes> QUIP_FUNCTION void store(T *address, const U (&values)[Lanes]) {
  Vector<T, Lanes> vector;
  vector.round(values);
  store(address, vector);
}

template <typename T, int Lanes> QUIP_FUNCTION void store(Vector<T, Lanes> *registers, const float (&values)[Lanes]) {
  registers->round(values);
}

// The caches drop it first.
template <typename T, int Lanes> QUIP_FUNCTION void storePastCache(T *address, const Vector<T, Lanes> &vector) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(vector) == 16)
    return __stcs(reinterpret_cast<uint4 *>(address), reinterpret_cast<const uint4 &>(vector));
  if constexpr (sizeof(vector) == 8)
    return __stcs(reinterpret_cast<uint2 *>(address), reinterpret_cast<const uint2 &>(vector));
#endif
  store(address, vector);
}

template <typename T, typename U, int Lanes>
QUIP_FUNCTION void storeInterleaved(T *address, const U (&even)[Lanes], const U (&odd)[Lanes]) {
  U halves[2][Lanes];
#pragma unroll
  for (int at = 0; at < 2 * Lanes; ++at)
    halves[at / Lanes][at % Lanes] = at % 2 ? odd[at / 2] : even[at / 2];
  store(address, halves[0]);
  store(address + Lanes, halves[1]);
}

// A thread's sum of exp(x - most), which follows `most` as that grows.
struct RunningSum {
  float sum = 0, most = floatOfBits(0xff800000u);

  // `raised` is the maximum of these and all earlier values.
  template <int Lanes> QUIP_FUNCTION void add(const float (&values)[Lanes], float raised) {
    // While all are -inf, their difference would be NaN.
    const float base = raised == floatOfBits(0xff800000u) ? 0 : raised;
    sum = relativeTo(base);
    most = raised;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane)
      sum += math::exp(values[lane] - base);
  }
  QUIP_FUNCTION float relativeTo(float base) const { return sum * math::exp(most - base); }
};

// Gives every thread of a row the row's result. Width is a power of two up to 32,
// or a multiple of 32.
template <typename Combiner, int Width, typename T> QUIP_FUNCTION T reduceRow(T value, void *scratch) {
#pragma unroll
  for (int distance = (Width < 32 ? Width : 32) / 2; distance > 0; distance /= 2)
    value = Combiner::of(value, __shfl_xor_sync(0xffffffff, value, distance));
  if (Width <= 32)
    return value;

  T *warps = static_cast<T *>(scratch) + threadIdx.x / Width * (Width / 32);
  if (threadIdx.x % 32 == 0)
    warps[threadIdx.x % Width / 32] = value;
  __syncthreads();
  value = warps[0];
#pragma unroll
  for (int warp = 1; warp < Width / 32; ++warp)
    value = Combiner::of(value, warps[warp]);
  __syncthreads();
  return value;
}

// Leaves the columns' results with the threads of the block's first row.
template <typename Combiner, int Width, int Height, typename T, int Lanes>
QUIP_FUNCTION void reduceColumns(T (&values)[Lanes], void *scratch) {
  if (Height == 1)
    return;
  T *all = static_cast<T *>(scratch) + threadIdx.x;
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane)
    all[lane * Height * Width] = values[lane];
  __syncthreads();
  if (threadIdx.x < Width) {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane)
      for (int row = 1; row < Height; ++row)
        values[lane] = Combiner::of(values[lane], all[(lane * Height + row) * Width]);
  }
  __syncthreads();
}
