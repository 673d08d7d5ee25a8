//===- Cards.h - All that quipc knows of each GPU ---------------*- C++ -*-===//
//
// The compiler and the runtime both read this, so it needs no LLVM.
// scripts/check-cards holds it against cuDNN and NVRTC.
//
//===----------------------------------------------------------------------===//

#ifndef QUIPC_TARGET_CARDS_H
#define QUIPC_TARGET_CARDS_H

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace quipc::target {

/// Compute capabilities are written as 90 for sm_90. PTX for this one runs on
/// every supported card.
inline constexpr unsigned kLeastCapability = 80;
/// From this one on, tensor cores multiply 8-bit floats.
inline constexpr unsigned kLeastFp8Capability = 89;
/// What every supported card gives a block.
inline constexpr int64_t kPortableSharedBytes = 99 << 10;

/// What cuDNN's attention can do on a card, and which workspace it needs.
struct AttentionTraits {
  int64_t largestHead = 128;
  /// Its sums have room for heads of a multiple of this size.
  int64_t sizeMultiple = 8;
  /// The f32 copies of the queries' gradient in the backward pass.
  int64_t querySums = 2;
  /// Whether a deterministic backward pass takes dropout or a mask.
  bool isAlwaysDeterministic = true;
  /// Whether it stores the gradient of the scores, or else sums in f32.
  bool storesScores = true;
  /// Whether each pass stores dropout's mask, a bit for each score.
  bool storesDropout = false;
};

/// What the cards of one major compute capability share.
struct Generation {
  /// Whether a kernel can start before those that it follows have ended.
  bool startsEarly = false;
  /// Who supplies kernels for library ops, in order of preference. These are
  /// the names of lib/Providers.
  std::span<const std::string_view> providers;
  bool hasTensorMemory = false;
  AttentionTraits attention{};
};

struct Limits {
  int multiprocessors;
  /// For one block that opts in.
  int64_t sharedBytes;
  /// For one multiprocessor.
  int threads, blocks;
};

/// As in the data sheet: dense, and with sums in f32.
struct Peaks {
  double gigabytesPerSecond, halfTeraflops, floatTeraflops;
};

struct Card {
  std::string name;
  unsigned capability;
  int64_t mebibytes;
  Limits limits;
  Peaks peaks;

  const Generation &getGeneration() const;
};

std::span<const Card> listCards();
/// The card that a step is planned for when none is named.
const Card &getDefaultCard();

/// A listed card, whatever the case and the punctuation of its name; or for
/// "sm_87", the nearest listed card with that capability in place of its own.
std::optional<Card> findCard(std::string_view name);

/// An unknown generation gets only what all known ones can do.
const Generation &getGeneration(unsigned capability);

/// Whether a cubin that was built for one capability runs on another.
inline bool runsCubin(unsigned capability, unsigned builtFor) {
  return capability / 10 == builtFor / 10 && capability >= builtFor;
}

} // namespace quipc::target

#endif // QUIPC_TARGET_CARDS_H
