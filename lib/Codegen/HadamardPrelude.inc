
// Hadamard transforms of a row in shared memory, by a block of Width threads. A thread
// writes its vectors to input(), all call run(), and it reads the same vectors from output().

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

// On tensor cores. The row is a matrix with rows of Piece elements: Sylvester's matrix mixes
// each of those, and then one product mixes them all. A warp computes Tall x Wide tiles of it.
template <typename T, int Size, int Piece, int Width, int Tall, int Wide> struct TiledHadamard {
  // The padding puts a column's elements in different banks.
  static constexpr int kPieces = Size / Piece, kTiles = (kPieces + 15) / 16, kPitch = Piece + 16 / sizeof(T);
  T *const row;

  QUIP_FUNCTION explicit TiledHadamard(void *memory) : row(static_cast<T *>(memory)) {
    for (u32 at = kPieces * kPitch + threadIdx.x * 4; at < kTiles * 16 * kPitch; at += Width * 4)
      store(row + at, Vector<T, 4>{});
  }
  QUIP_FUNCTION T *input(u32 column) const { return row + column + column / Piece * (kPitch - Piece); }
  QUIP_FUNCTION T *output(u32 column) const { return input(column); }

  QUIP_FUNCTION void run(const u32 *signs, float scale) const {
    mixWithinPieces();
    __syncthreads();
    // The three products' entries have the magnitudes 1/4, 1/4 and 2.
    mixPieces(signs, scale * 8);
    __syncthreads();
  }

  // Sylvester's 16 x 16 matrix over 4, but the identity for those of three index bits outside `mixed`.
  static QUIP_FUNCTION void getSylvester(u32 (&a)[4], u32 mixed) {
    u32 pair = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 i = threadIdx.x % 32 / 4, j = threadIdx.x % 4 * 2 + half, sign = 0x96 >> (i & j & mixed) & 1;
      if (((i ^ j) & ~mixed) == 0)
        pair |= (sign << 15 | (kIsF16<T> ? 0x3400 : 0x3e80)) << 16 * half;
    }
    a[0] = a[1] = a[2] = pair;
    a[3] = pair ^ 0x80008000;
  }

  // A warp's 256 elements are two right operands as they lie. Their product mixes the position's
  // bits 0, 3, 4 and 1, and comes out transposed: a second mixes bits 5, 6, 7 and 2, and turns it back.
  QUIP_FUNCTION void mixWithinPieces() const {
    u32 first[4], second[4];
    getSylvester(first, Piece > 16 ? 7 : 3);
    getSylvester(second, (Piece - 1) / 32);
#pragma unroll 4
    for (u32 start = 0; start < Size; start += Width * 8) {
      const u32 column = start + threadIdx.x * 8;
      const bool isInRow = Size % (Width * 8) == 0 || column < Size;
      Vector<T, 8> vector = {};
      if (isInRow)
        load(vector, input(column));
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
      if (isInRow)
        store(input(column), values);
    }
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

  // A word of `signs` has a thread's entries of Tall tiles, so that a shift and a mask give two.
  static QUIP_FUNCTION void multiplyStrip(float (&sums)[Tall][Wide][4], const u32 *signs, const T *strip) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const u32 bits = signs[tile * 32 + threadIdx.x % 32];
      Operand<T> b[Wide / 2][4];
#pragma unroll
      for (int n = 0; n < Wide / 2; ++n)
        loadOperands(b[n], strip + tile * 16 * kPitch + n * 16);
#pragma unroll
      for (int m = 0; m < Tall; ++m) {
        u32 a[4];
#pragma unroll
        for (int part = 0; part < 4; ++part)
          a[part] = makeTwos(bits << (4 * m + part));
#pragma unroll
        for (int n = 0; n < Wide; ++n)
          multiply(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  QUIP_FUNCTION void mixPieces(const u32 *signs, float scale) const {
    constexpr u32 kDown = (kTiles + Tall - 1) / Tall, kAcross = Width / 32 / kDown, kStrips = Piece / 8 / Wide;
    const u32 down = threadIdx.x / 32 % kDown, across = threadIdx.x / 32 / kDown;
#pragma unroll 1
    for (u32 round = 0; round < kStrips; round += kAcross) {
      const bool works = (kDown * kAcross * 32 == Width || across < kAcross) &&
                         (kStrips % kAcross == 0 || round + across < kStrips);
      T *const strip = row + (round + across) * 8 * Wide;
      float sums[Tall][Wide][4] = {};
      if (works)
        multiplyStrip(sums, signs + down * kTiles * 32, strip);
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
  QUIP_FUNCTION Real *output(u32 column) const { return row + column; }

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
