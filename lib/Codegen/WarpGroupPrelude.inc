
// Hadamard transforms whose rows stay in registers, for sm_90's warp groups. Other cards run the same
// steps with each warp by itself, which reads shared memory four times as often.
//
// A thread has four vectors of each 128 columns, 32 apart, and four threads share those columns. That is
// how a product lays out its left operand and its result, if a row of a matrix has its columns in another
// order, which Sylvester's matrix does not notice. So a thread's vectors are multiplied by Sylvester's matrix
// as they are, and then go through shared memory as the right operand of the dense factor.

// A panel has rows of 64 elements, whose chunks of 16 bytes are swizzled.
QUIP_FUNCTION u32 findChunk(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// The panels must start at a multiple of their swizzle's period.
QUIP_FUNCTION char *findPanels() {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(1024) char panelMemory[];
  return panelMemory;
#else
  return sharedMemory;
#endif
}

// Lets the tensor cores see what all threads have stored.
QUIP_FUNCTION void sharePanels() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

// A warp's 16 rows of a product with the 64 columns of a panel.
template <typename T> struct PanelProduct {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  float sums[8][4];

#define QUIP_FOUR(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define QUIP_SUMS QUIP_FOUR(0), QUIP_FOUR(1), QUIP_FOUR(2), QUIP_FOUR(3), QUIP_FOUR(4), QUIP_FOUR(5), QUIP_FOUR(6), QUIP_FOUR(7)
#define QUIP_WGMMA(kind, type, rest, ...) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async" kind ".f32." type "." type \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27," \
               "%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, " rest "adds, 1, 1, 1; }" \
               : QUIP_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(rows)), "r"(int(adds)) __VA_ARGS__)
  static QUIP_FUNCTION u64 describe(const char *rows) {
    return 1ull << 62 | 64ull << 32 | (u32(__cvta_generic_to_shared(rows)) / 16 + (64 << 16));
  }
  QUIP_FUNCTION void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  QUIP_FUNCTION void add(const u32 (&a)[4], const char *rows, bool adds) {
    if (kIsF16<T>)
      QUIP_WGMMA(".sync.aligned.m64n64k16", "f16", "");
    else
      QUIP_WGMMA(".sync.aligned.m64n64k16", "bf16", "");
  }
  template <int Selector> QUIP_FUNCTION void addSparse(const u32 (&a)[4], const char *rows, u32 places, bool adds) {
    if (kIsF16<T>)
      QUIP_WGMMA(".sp.sync.aligned.m64n64k32", "f16", "%38, %39, ", , "r"(places), "n"(Selector));
    else
      QUIP_WGMMA(".sp.sync.aligned.m64n64k32", "bf16", "%38, %39, ", , "r"(places), "n"(Selector));
  }
  QUIP_FUNCTION void end() { asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : QUIP_SUMS : : "memory"); }
#else
  float sums[8][4] = {};

  QUIP_FUNCTION void begin() {}
  QUIP_FUNCTION void add(const u32 (&a)[4], const char *rows, bool) {
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      u32 b[4];
      loadTransposed(b, rows + findChunk(threadIdx.x % 16, n + threadIdx.x % 32 / 16));
      multiplyTiles<kIsF16<T>>(sums[n], a, b[0], b[1]);
      multiplyTiles<kIsF16<T>>(sums[n + 1], a, b[2], b[3]);
    }
  }
  template <int Selector> QUIP_FUNCTION void addSparse(const u32 (&a)[4], const char *rows, u32 places, bool) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      u32 b[4];
      loadTransposed(b, rows + findChunk(threadIdx.x % 32, n));
      multiplySparseTiles<kIsF16<T>, Selector>(sums[n], a, b, places);
    }
  }
  QUIP_FUNCTION void end() {}
#endif
};

// Sylvester's 64 x 64 matrix over 8, as a panel.
template <typename T> QUIP_FUNCTION void storeSylvester(char *panel, u32 threads) {
  for (u32 at = threadIdx.x; at < 64 * 8; at += threads) {
    float values[8];
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      const u32 both = at / 8 & at % 8 * 8 + lane;
      values[lane] = (0x96 >> both % 8 ^ 0x96 >> both / 8) & 1 ? -0.125f : 0.125f;
    }
    store(reinterpret_cast<T *>(panel + findChunk(at / 8, at % 8)), values);
  }
}

// The row is a matrix of Order rows and 64 * Pieces columns. A thread has an upper and a lower one of those rows:
// those of the two pieces, or else two adjacent ones. Their sum and difference make the dense factor sparse.
template <typename T, int Order, int Pieces> struct GroupHadamard {
  static constexpr int kSteps = (Order + 31) / 32, kPanelBytes = (Order + 63) / 64 * 64 * 128;
  char *const panels;
  const char *const sylvester;
  Vector<T, 8> inputs[4][Pieces], results[4][Pieces];

  QUIP_FUNCTION GroupHadamard(char *panels, const char *sylvester) : panels(panels), sylvester(sylvester) {}

  // Where a thread may keep a vector of its own until it has ended that step.
  QUIP_FUNCTION T *findSlot(int step, int piece) const {
    const u32 quad = threadIdx.x % 32 / 4, row = threadIdx.x / 32 * 16 + quad % 2 * 4 + quad / 2;
    return reinterpret_cast<T *>(panels + (findChunk(row, threadIdx.x % 4) ^ step / 2 * 64) +
                                 (Pieces == 2 ? step % 2 * kPanelBytes + piece * 1024 : step % 2 * 1024));
  }

  // Threads beyond the row give zeros.
  QUIP_FUNCTION void beginStep(int step) {
#pragma unroll
    for (int piece = 0; piece < Pieces; ++piece)
      inputs[step][piece] = {};
  }
  template <typename Values> QUIP_FUNCTION void put(int step, int piece, const Values &values) {
    inputs[step][piece] = toVector<T>(values);
  }
  QUIP_FUNCTION void endStep(int step) {
    if (step % (4 / Pieces) == 4 / Pieces - 1)
      mixWithinRows(Pieces == 2 ? step / 2 : 0);
  }

  QUIP_FUNCTION void mixWithinRows(int half) {
    u32 a[4][4];
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const int step = at / 8, isLower = at % 2;
      a[at / 4][at % 4] = (Pieces == 2 ? inputs[2 * half + step][isLower % Pieces] : inputs[2 * isLower + step][0]).pairs[at / 2 % 4];
    }
    PanelProduct<T> product;
    product.begin();
#pragma unroll
    for (int depth = 0; depth < 4; ++depth)
      product.add(a[depth], sylvester + depth * 16 * 128, depth != 0);
    product.end();
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
      u32 pairs[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const float *sums = product.sums[chunk + at / 2];
        pairs[at] = at % 2 ? roundPair(T(), sums[0] - sums[2], sums[1] - sums[3]) : roundPair(T(), sums[0] + sums[2], sums[1] + sums[3]);
      }
      // With two pieces, a panel has the same 32 columns of both halves, which are mixed last.
      if (Pieces == 2)
        storeChunks(panels + chunk / 4 * kPanelBytes, half * 4 + chunk % 4, pairs);
      else
        storeChunks(panels, chunk, pairs);
    }
  }

  // The sums and the differences of two chunks. Half of the quads swap their two rows, which spares bank conflicts.
  static QUIP_FUNCTION void storeChunks(char *panel, int chunk, const u32 (&pairs)[4]) {
    const auto find = [&](u32 quad, u32 at) {
      return panel + (findChunk(threadIdx.x / 32 * 16 + 2 * quad + (at % 2 ^ quad / 4), at / 2) ^ chunk * 16);
    };
#if __CUDA_ARCH__ >= 900
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};"
                 : : "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
                     "r"(u32(__cvta_generic_to_shared(find(threadIdx.x % 8, threadIdx.x % 32 / 8)))) : "memory");
#else
#pragma unroll
    for (int at = 0; at < 4; ++at)
      reinterpret_cast<u32 *>(find(threadIdx.x % 32 / 4, at))[threadIdx.x % 4] = pairs[at];
#endif
  }

  // After sharePanels(). A thread has two words of `signs` with its entries' signs, and two with their places.
  QUIP_FUNCTION void mixRows(const u32 *signs, float scale) {
    Vector<u32, 4> bits;
    load(bits, signs + threadIdx.x * 4);
#ifdef __CUDA_ARCH__
    // Or the entries would be made once, and take their registers for good.
    asm volatile("" : "+r"(bits.lanes[0]), "+r"(bits.lanes[1]), "+r"(bits.lanes[2]), "+r"(bits.lanes[3]));
#endif
    u32 a[kSteps][4], places[(kSteps + 1) / 2];
#pragma unroll
    for (int at = 0; at < 4 * kSteps; ++at) {
      a[at / 4][at % 4] = makeTwos(bits[at / 16] << at % 16);
      places[at / 8] = bits[2 + at / 16] >> at / 8 % 2 & 0x55555555 | 0x88888888;
    }
#pragma unroll
    for (int panel = 0; panel < Pieces; ++panel) {
      PanelProduct<T> product;
      product.begin();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const char *rows = panels + panel * kPanelBytes + step * 32 * 128;
        if (step % 2 == 0)
          product.template addSparse<0>(a[step], rows, places[step / 2], step != 0);
        else
          product.template addSparse<1>(a[step], rows, places[step / 2], true);
      }
      product.end();
      // The two products' entries have the magnitudes 1/8 and 2.
      takeResults(product.sums, panel, scale * 4);
    }
  }

  QUIP_FUNCTION void takeResults(const float (&sums)[8][4], int panel, float scale) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int isLower = at % 2, half = at / 2;
      float values[8];
#pragma unroll
      for (int lane = 0; lane < 8; ++lane) {
        const int part = 2 * isLower + lane % 2;
        const float first = sums[lane / 2][part], second = sums[4 + lane / 2][part];
        if (Pieces == 2)
          values[lane] = math::fma(second, half ? -scale : scale, first * scale);
        else
          values[lane] = (half ? second : first) * scale;
      }
      (Pieces == 2 ? results[2 * half + panel][isLower % Pieces] : results[2 * isLower + half][0]).round(values);
    }
  }
};

template <typename T, int Lanes> QUIP_FUNCTION void load(Vector<T, Lanes> &vector, const Vector<T, Lanes> &held) { vector = held; }

// Without a copy in the first-level cache.
template <typename T, typename Values> QUIP_FUNCTION void storeOnly(T *address, const Values &values) {
  const Vector<T, 8> vector = toVector<T>(values);
#ifdef __CUDA_ARCH__
  const u32 *words = reinterpret_cast<const u32 *>(&vector);
  if constexpr (sizeof(vector) == 16) {
    asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1,%2,%3,%4};"
                 : : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
    return;
  } else if constexpr (sizeof(vector) == 8) {
    asm volatile("st.global.L1::no_allocate.v2.b32 [%0], {%1,%2};" : : "l"(address), "r"(words[0]), "r"(words[1]) : "memory");
    return;
  }
#endif
  store(address, vector);
}
