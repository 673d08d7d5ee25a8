//===- CompareKernels.h - A CUDA kernel against the CPU's -------*- C++ -*-===//

#ifndef QUIPC_TEST_CODEGEN_COMPAREKERNELS_H
#define QUIPC_TEST_CODEGEN_COMPAREKERNELS_H

#include "CudaShim.h"

#include <initializer_list>

namespace check {

/// The floats come first. Those of 8 bits are compared as bytes, unless they
/// come from sums of 16.
enum class Element { Bf16, F16, F32, F64, Bool, I8, I16, I32, I64, E4m3 };
constexpr size_t kBytes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1};

/// What another order of summation may change, as a share of the operand's
/// largest magnitude: one step for 16-bit floats, and 32 for the others.
constexpr double kTolerances[] = {0x1p-7, 0x1p-10, 0x1p-18, 0x1p-47};

/// Those that are only read come first. Codes have random bits.
enum class Use { Read, Decode, Write, Accumulate };

struct Operand {
  Element element;
  size_t size;
  Use use;
  /// The input whose memory this output has in the planned program, or -1.
  int overwrites;

  size_t getBytes() const { return size * kBytes[int(element)]; }
  bool isFloat() const { return element <= Element::F64; }
};

struct Case {
  const char *description;
  shim::Kernel cuda;
  unsigned blocks, threads, sharedBytes;
  void (*cpu)(void *const *operands, long first, long last);
  long cpuBlocks;
  /// The narrowest type in which the two add in different orders. Unless that
  /// is a float, results must be equal.
  Element sums;
  std::initializer_list<Operand> operands;
};

template <typename T>
T &at(void *data, size_t position) {
  return static_cast<T *>(data)[position];
}

inline double getFloat(Element element, void *data, size_t position) {
  switch (element) {
  case Element::Bf16:
    return __builtin_bit_cast(
        float, unsigned(at<unsigned short>(data, position)) << 16);
  case Element::F16:
    return at<_Float16>(data, position);
  case Element::F32:
    return at<float>(data, position);
  case Element::E4m3: {
    unsigned byte = at<unsigned char>(data, position);
    return 0x1p120 *
           __builtin_bit_cast(float, byte >> 7 << 31 | (byte & 127) << 20);
  }
  default:
    return at<double>(data, position);
  }
}

/// Floats lie in [0.25, 0.95), where roots, logarithms and Adam's corrections
/// are finite. Integers reach beyond both ends of the tests' tables, but a
/// single one may be a count, and is positive. A single bool is `flag`.
inline void fill(const Operand &operand, void *data, bool flag) {
  for (size_t position = 0; position < operand.size; ++position) {
    double number = 0.25 + 0.7 * drand48();
    long integer = operand.use == Use::Decode
                       ? mrand48() * (1L << 32) | unsigned(mrand48())
                       : lrand48() % 48 + (operand.size == 1 ? 1 : -3);
    if (operand.element == Element::Bf16)
      at<unsigned short>(data, position) =
          __builtin_bit_cast(unsigned, float(number)) >> 16;
    else if (operand.element == Element::F16)
      at<_Float16>(data, position) = _Float16(number);
    else if (operand.element == Element::F32)
      at<float>(data, position) = float(number);
    else if (operand.element == Element::F64)
      at<double>(data, position) = number;
    else if (operand.element == Element::Bool)
      at<bool>(data, position) = operand.size == 1 ? flag : integer & 1;
    else
      memcpy(&at<char>(data, position * kBytes[int(operand.element)]), &integer,
             kBytes[int(operand.element)]);
  }
}

inline void compare(const Case &test, size_t number, void *actual,
                    void *expected) {
  const Operand &operand = test.operands.begin()[number];
  bool mayRoundApart =
      operand.element == Element::E4m3 && test.sums <= Element::F16;
  if (!operand.isFloat() && !mayRoundApart) {
    if (memcmp(actual, expected, operand.getBytes()) == 0)
      return;
    printf("FAILED: the integers of p%zu differ\n", number);
    exit(EXIT_FAILURE);
  }
  double tolerance = 0, allowed = 0;
  if (mayRoundApart)
    tolerance = kTolerances[int(Element::Bf16)];
  else if (test.sums <= Element::F64)
    tolerance = __builtin_fmax(kTolerances[int(test.sums)],
                               kTolerances[int(operand.element)]);
  for (size_t position = 0; position < operand.size; ++position)
    if (double want = getFloat(operand.element, expected, position);
        __builtin_isfinite(want))
      allowed = __builtin_fmax(allowed, tolerance * __builtin_fabs(want));
  for (size_t position = 0; position < operand.size; ++position) {
    double got = getFloat(operand.element, actual, position),
           want = getFloat(operand.element, expected, position);
    double step = mayRoundApart ? __builtin_fabs(want) / 8 : 0;
    if (got == want || __builtin_fabs(got - want) <= allowed + step)
      continue;
    printf("FAILED: p%zu[%zu] is %.17g, but %.17g on the CPU\n", number,
           position, got, want);
    exit(EXIT_FAILURE);
  }
}

inline void runOnce(const Case &test, bool backwards) {
  const Operand *operands = test.operands.begin();
  size_t count = test.operands.size();
  void **onGpu = new void *[count], **onCpu = new void *[count];
  for (size_t number = 0; number < count; ++number) {
    const Operand &operand = operands[number];
    size_t bytes = operand.getBytes();
    onCpu[number] = malloc(bytes);
    if (operand.overwrites >= 0)
      onGpu[number] = onGpu[operand.overwrites];
    else
      shim::require(posix_memalign(&onGpu[number], 16, bytes) == 0,
                    "out of memory");
    if (operand.use != Use::Write) {
      fill(operand, onCpu[number], !backwards);
      memcpy(onGpu[number], onCpu[number], bytes);
      continue;
    }
    // NaN as any float, and never what the other side leaves unwritten.
    memset(onCpu[number], 0xff, bytes);
    if (operand.overwrites < 0)
      memset(onGpu[number], operand.isFloat() ? 0xff : 0xa5, bytes);
  }

  test.cpu(onCpu, 0, test.cpuBlocks);
  shim::launch(test.cuda, test.blocks, test.threads, test.sharedBytes, onGpu,
               backwards);

  for (size_t number = 0; number < count; ++number)
    if (operands[number].use >= Use::Write)
      compare(test, number, onGpu[number], onCpu[number]);
  for (size_t number = 0; number < count; ++number) {
    free(onCpu[number]);
    if (operands[number].overwrites < 0)
      free(onGpu[number]);
  }
  delete[] onGpu;
  delete[] onCpu;
}

inline void run(const Case &test) {
  printf("%s ", test.description);
  fflush(stdout);
  srand48(1);
  for (bool backwards : {false, true})
    runOnce(test, backwards);
  puts("ok");
}

} // namespace check

#endif // QUIPC_TEST_CODEGEN_COMPAREKERNELS_H
