
// Hadamard transforms of a row in shared memory, by a block of Width threads. A thread
// gives its vectors to put(), all call run(), and then any may read any element at find().

#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) char sharedMemory[];

// sums (16 x 8) += a (16 x 16) times b (16 x 8), spread over a warp as mma.m16n8k16 has them.
template <bool IsF16> QUIP_FUNCTION void multiplyTiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define QUIP_MMA(type) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if (IsF16)
    QUIP_MMA("f16");
  else
    QUIP_MMA("bf16");
}

// The same with 16 x 32 times 32 x 8, where `a` has two of every four entries. Those of a quad's
// threads that `Selector` names say which, in `places`.
template <bool IsF16, int Selector>
QUIP_FUNCTION void multiplySparseTiles(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[4], u32 places) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define QUIP_SPARSE "mma.sp::ordered_metadata"
#else
#define QUIP_SPARSE "mma.sp"
#endif
#define QUIP_SPARSE_MMA(type) \
  asm(QUIP_SPARSE ".sync.aligned.m16n8k32.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, " \
                  "{%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places), "n"(Selector))
  if (IsF16)
    QUIP_SPARSE_MMA("f16");
  else
    QUIP_SPARSE_MMA("bf16");
}

// Each thread names a row of one of four 8 x 8 matrices, and gets part of a column of each.
QUIP_FUNCTION void loadTransposed(u32 (&pairs)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
}
#endif

// 2 or -2 in each half, as bf16 and as f16, with the signs that `bits` has.
QUIP_FUNCTION u32 makeTwos(u32 bits) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, 0x80008000, 0x40004000, 0xea;" : "+r"(bits));
  return bits;
#else
  return bits & 0x80008000 | 0x40004000;
#endif
}

// Two numbers for the tensor cores. An f32 is the exact sum of three bf16 terms.
template <typename T> struct Operand {
  static constexpr int kTerms = sizeof(T) / 2 * 2 - 1;
  u32 terms[kTerms];
};

template <typename T> QUIP_FUNCTION Operand<T> makeOperand(float low, float high) {
  Operand<T> operand;
  if constexpr (sizeof(T) == 2) {
    operand.terms[0] = roundPair(T(), low, high);
  } else {
#pragma unroll
    for (int term = 2; term >= 0; --term) {
      operand.terms[term] = bitsOfFloat(low) >> 16 | bitsOfFloat(high) & 0xffff0000;
      low -= floatOfBits(bitsOfFloat(low) & 0xffff0000);
      high -= floatOfBits(bitsOfFloat(high) & 0xffff0000);
    }
  }
  return operand;
}

template <typename T> constexpr bool kIsF16 = false;
template <> constexpr bool kIsF16<f16> = true;

template <typename T>
QUIP_FUNCTION void multiply(float (&sums)[4], const u32 (&a)[4], const Operand<T> &b0, const Operand<T> &b1) {
#pragma unroll
  for (int term = 0; term < Operand<T>::kTerms; ++term)
    multiplyTiles<kIsF16<T>>(sums, a, b0.terms[term], b1.terms[term]);
}

template <typename T, int Lanes> QUIP_FUNCTION Vector<T, Lanes> toVector(const Vector<T, Lanes> &vector) { return vector; }
template <typename T, typename U, int Lanes> QUIP_FUNCTION Vector<T, Lanes> toVector(const U (&values)[Lanes]) {
  Vector<T, Lanes> vector;
  vector.round(values);
  return vector;
}

// On tensor cores. The row is a matrix with rows of Piece elements: Sylvester's matrix mixes
// each of those, and then one product mixes them all. A warp computes Tall x Wide tiles of it.
// If IsSparse, the first step also gives each pair of pieces its sum and its difference. Any two
// signs then need just one of those, which is the sparsity that tensor cores run faster.
template <typename T, int Size, int Piece, int Width, int Tall, int Wide, bool IsSparse> struct TiledHadamard {
  // The padding puts a column's elements in different banks.
  static constexpr int kPieces = Size / Piece, kTiles = (kPieces + 15) / 16, kPitch = Piece + 16 / sizeof(T);
  static constexpr int kSpread = IsSparse ? 2 : 1, kMixed = kSpread * Piece, kSteps = (kTiles + kSpread - 1) / kSpread;
  static constexpr bool kHasWholeWarps = Size % 256 == 0;
  T *const row;
  const u32 firstPair, secondPair;

  QUIP_FUNCTION explicit TiledHadamard(void *memory)
      : row(static_cast<T *>(memory)), firstPair(getSylvester(kMixed > 16 ? 7 : 3)),
        secondPair(getSylvester((kMixed - 1) / 32)) {
    for (u32 at = kPieces * kPitch + threadIdx.x * 4; at < kTiles * 16 * kPitch; at += Width * 4)
      store(row + at, Vector<T, 4>{});
  }
  QUIP_FUNCTION T *find(u32 column) const { return row + column + column / Piece * (kPitch - Piece); }

  template <typename Values> QUIP_FUNCTION void put(u32 column, const Values &values) const {
    if constexpr (kHasWholeWarps)
      store(find(column), mixWithinPieces(toVector<T>(values)));
    else
      store(find(column), values);
  }

  QUIP_FUNCTION void run(const u32 *signs, float scale) const {
#pragma unroll 4
    for (u32 start = 0; start < Size && !kHasWholeWarps; start += Width * 8) {
      const u32 column = start + threadIdx.x * 8;
      Vector<T, 8> vector = {};
      if (column < Size)
        load(vector, find(column));
      vector = mixWithinPieces(vector);
      if (column < Size)
        store(find(column), vector);
    }
    __syncthreads();
    // The three products' entries have the magnitudes 1/4, 1/4 and 2.
    mixPieces(signs, scale * 8);
    __syncthreads();
  }

  // Sylvester's 16 x 16 matrix over 4, but the identity for those of three index bits outside `mixed`.
  // This is a thread's first register of it.
  static QUIP_FUNCTION u32 getSylvester(u32 mixed) {
    u32 pair = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 i = threadIdx.x % 32 / 4, j = threadIdx.x % 4 * 2 + half, sign = 0x96 >> (i & j & mixed) & 1;
      if (((i ^ j) & ~mixed) == 0)
        pair |= (sign << 15 | (kIsF16<T> ? 0x3400 : 0x3e80)) << 16 * half;
    }
    return pair;
  }

  // A warp's 256 elements are two right operands as they lie. Their product mixes the position's
  // bits 0, 3, 4 and 1, and comes out transposed: a second mixes bits 5, 6, 7 and 2, and turns it back.
  QUIP_FUNCTION Vector<T, 8> mixWithinPieces(const Vector<T, 8> &vector) const {
    const u32 first[] = {firstPair, firstPair, firstPair, firstPair ^ 0x80008000},
              second[] = {secondPair, secondPair, secondPair, secondPair ^ 0x80008000};
    float once[2][4] = {}, twice[2][4] = {}, values[8];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      multiply(once[i], first, getPair(vector, 2 * i), getPair(vector, 2 * i + 1));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      multiply(twice[i], second, makeOperand<T>(once[0][2 * i], once[0][2 * i + 1]),
               makeOperand<T>(once[1][2 * i], once[1][2 * i + 1]));
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      values[lane] = twice[lane / 2 % 2][lane / 4 * 2 + lane % 2];
    return toVector<T>(values);
  }

  static QUIP_FUNCTION Operand<T> getPair(const Vector<T, 8> &vector, int pair) {
    if constexpr (sizeof(T) == 2)
      return {{vector.pairs[pair]}};
    else
      return makeOperand<T>(vector[2 * pair], vector[2 * pair + 1]);
  }

  // The 16 x 16 elements from `corner` on, as two right operands.
  static QUIP_FUNCTION void loadOperands(Operand<T> (&b)[4], const T *corner) {
    const u32 lane = threadIdx.x % 32;
    u32 pairs[4];
    if constexpr (sizeof(T) == 2)
      loadTransposed(pairs, corner + lane % 16 * kPitch + lane / 16 * 8);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if constexpr (sizeof(T) == 2) {
        b[part] = {{pairs[part]}};
      } else {
        const T *at = corner + (lane % 4 * 2 + part % 2 * 8) * kPitch + lane / 4 + part / 2 * 8;
        b[part] = makeOperand<T>(at[0], at[kPitch]);
      }
    }
  }

  // The 32 x 8 elements from `corner` on, or the first half of them and zeros.
  static QUIP_FUNCTION void loadTallOperands(Operand<T> (&b)[4], const T *corner, bool isHalf) {
    const u32 lane = threadIdx.x % 32;
    u32 pairs[4];
    if constexpr (sizeof(T) == 2)
      loadTransposed(pairs, corner + lane % (isHalf ? 16 : 32) * kPitch);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (isHalf && part >= 2) {
        b[part] = {};
      } else if constexpr (sizeof(T) == 2) {
        b[part] = {{pairs[part]}};
      } else {
        const T *at = corner + (lane % 4 * 2 + part * 8) * kPitch + lane / 4;
        b[part] = makeOperand<T>(at[0], at[kPitch]);
      }
    }
  }

  static QUIP_FUNCTION void multiplySparse(float (&sums)[4], const u32 (&a)[4], const Operand<T> (&b)[4], u32 bits, int tile) {
    const u32 places = bits >> tile / 2 & 0x55555555 | 0x88888888;
#pragma unroll
    for (int term = 0; term < Operand<T>::kTerms; ++term) {
      const u32 terms[] = {b[0].terms[term], b[1].terms[term], b[2].terms[term], b[3].terms[term]};
      if (tile % 2 == 0)
        multiplySparseTiles<kIsF16<T>, 0>(sums, a, terms, places);
      else
        multiplySparseTiles<kIsF16<T>, 1>(sums, a, terms, places);
    }
  }

  // A word of `signs` has a thread's entries of Tall tiles, so that a shift and a mask give two.
  // Only the first `tiles` of those exist.
  static QUIP_FUNCTION void multiplyStrip(float (&sums)[Tall][Wide][4], const u32 *signs, const T *strip, int tiles) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Vector<u32, kSpread> bits;
      load(bits, signs + (step * 32 + threadIdx.x % 32) * kSpread);
      Operand<T> b[Wide * kSpread / 2][4];
#pragma unroll
      for (int n = 0; n < Wide * kSpread / 2; ++n) {
        if constexpr (IsSparse)
          loadTallOperands(b[n], strip + step * 32 * kPitch + n * 8, 2 * step + 1 == kTiles);
        else
          loadOperands(b[n], strip + step * 16 * kPitch + n * 16);
      }
#pragma unroll
      for (int m = 0; m < Tall; ++m) {
        if (kTiles % Tall != 0 && m >= kTiles % Tall && m >= tiles)
          break;
        u32 a[4];
#pragma unroll
        for (int part = 0; part < 4; ++part)
          a[part] = makeTwos(bits[0] << (4 * m + part));
#pragma unroll
        for (int n = 0; n < Wide; ++n) {
          if constexpr (IsSparse)
            multiplySparse(sums[m][n], a, b[n], bits[1], m);
          else
            multiply(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  QUIP_FUNCTION void mixPieces(const u32 *signs, float scale) const {
    constexpr u32 kDown = (kTiles + Tall - 1) / Tall, kStrips = Piece / 8 / Wide;
    constexpr u32 kAcross = Width / 32 / kDown < kStrips ? Width / 32 / kDown : kStrips;
    // Each of the four tensor cores then gets some of the warps with fewer tiles.
    const u32 warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), down = warp / kAcross, across = warp % kAcross;
#pragma unroll 1
    for (u32 round = 0; round < kStrips; round += kAcross) {
      const bool works = (kDown * kAcross * 32 == Width || down < kDown) &&
                         (kStrips % kAcross == 0 || round + across < kStrips);
      T *const strip = row + (round + across) * 8 * Wide;
      float sums[Tall][Wide][4] = {};
      if (works)
        multiplyStrip(sums, signs + down * kSteps * 32 * kSpread, strip, kTiles - down * Tall);
      if (kDown > 1)
        __syncthreads();
#pragma unroll
      for (int half = 0; half < 2 * Tall; ++half) {
        const u32 piece = down * Tall * 16 + half * 8 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int n = 0; n < Wide; ++n) {
          const float *pair = sums[half / 2][n] + half % 2 * 2, values[2] = {pair[0] * scale, pair[1] * scale};
          if (works && (kPieces == kDown * Tall * 16 || piece < kPieces))
            store(strip + piece * kPitch + n * 8 + threadIdx.x % 4 * 2, values);
        }
      }
    }
  }
};

// For f64, and for rows too short for a tile. Bit `i * Order + j` of `signs` says that the
// dense factor is negative there.
template <typename Real, int Size, int Order, int Width> struct PlainHadamard {
  static constexpr int kPiece = Size / Order;
  Real *const row;

  QUIP_FUNCTION explicit PlainHadamard(void *memory) : row(static_cast<Real *>(memory)) {}
  QUIP_FUNCTION Real *input(u32 column) const { return row + Size + column; }
  QUIP_FUNCTION Real *find(u32 column) const { return row + column; }
  template <typename Values> QUIP_FUNCTION void put(u32 column, const Values &values) const { store(input(column), values); }

  QUIP_FUNCTION void run(const u32 *signs, Real scale) const {
    __syncthreads();
    for (u32 distance = 1; distance < kPiece; distance *= 2) {
      for (u32 pair = threadIdx.x; pair < Size / 2; pair += Width) {
        Real *low = input(2 * pair - (pair & distance - 1)), x = low[0], y = low[distance];
        low[0] = x + y;
        low[distance] = x - y;
      }
      __syncthreads();
    }
    for (u32 column = threadIdx.x; column < Size; column += Width) {
      Real sum = 0;
      for (u32 other = 0, bit = column / kPiece * Order; other < Order; ++other, ++bit)
        sum += (signs[bit / 32] >> bit % 32 & 1 ? -scale : scale) * *input(other * kPiece + column % kPiece);
      row[column] = sum;
    }
    __syncthreads();
  }
};
