// Vectors and reductions for a block of Height x Width threads.

// Adjacent elements, which move 16 bytes at a time.
template <typename T, int Lanes> struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Vector {
  T lanes[Lanes];
};

template <typename T, int Lanes> QUIP_FUNCTION void load(Vector<T, Lanes> &vector, const T *address) {
  vector = *reinterpret_cast<const Vector<T, Lanes> *>(address);
}

template <typename T, int Lanes> QUIP_FUNCTION void store(T *address, const Vector<T, Lanes> &vector) {
  *reinterpret_cast<Vector<T, Lanes> *>(address) = vector;
}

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
