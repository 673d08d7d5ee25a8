//===- Cards.cpp - All that quipc knows of each GPU -----------------------===//

#include "quipc/Target/Cards.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>

using namespace quipc::target;

const Generation &quipc::target::getGeneration(unsigned capability) {
  static constexpr std::string_view kHopperProviders[] = {
      "hopper-attention", "blas",           "dnn",      "attention",
      "hopper-gemm",      "hopper-grouped", "grouped",  "sort",
      "fp8-operands",     "recurrence",     "alignment"};
  static constexpr std::string_view kOtherProviders[] = {
      "blas", "dnn",          "attention",  "grouped",
      "sort", "fp8-operands", "recurrence", "alignment"};
  static constexpr Generation kAmpere{.providers = kOtherProviders};
  static constexpr Generation kHopper{
      .startsEarly = true,
      .providers = kHopperProviders,
      .attention = {.largestHead = 256, .sizeMultiple = 64, .querySums = 1}};
  static constexpr Generation kBlackwell{
      .startsEarly = true,
      .providers = kOtherProviders,
      .hasTensorMemory = true,
      .attention = {.isAlwaysDeterministic = false,
                    .storesScores = false,
                    .storesDropout = true}};
  static constexpr Generation kBlackwellRtx{.startsEarly = true,
                                            .providers = kOtherProviders};
  static constexpr Generation kUnknown{
      .startsEarly = true,
      .providers = kOtherProviders,
      .hasTensorMemory = true,
      .attention = {.isAlwaysDeterministic = false, .storesDropout = true}};
  switch (capability / 10) {
  case 8:
    return kAmpere;
  case 9:
    return kHopper;
  case 10:
    return kBlackwell;
  case 12:
    return kBlackwellRtx;
  default:
    return kUnknown;
  }
}

const Generation &Card::getGeneration() const {
  return target::getGeneration(capability);
}

std::span<const Card> quipc::target::listCards() {
  constexpr int64_t kKiB = 1 << 10;
  // The first card of a capability stands for all of them.
  static const std::array<Card, 14> cards{{
      {"A100", 80, 81920, {108, 163 * kKiB, 2048, 32}, {2039, 312, 19.5}},
      {"A100-40GB", 80, 40960, {108, 163 * kKiB, 2048, 32}, {1555, 312, 19.5}},
      {"RTX-3090", 86, 24576, {82, 99 * kKiB, 1536, 16}, {936, 71, 35.6}},
      {"A10", 86, 23028, {72, 99 * kKiB, 1536, 16}, {600, 125, 31.2}},
      {"A40", 86, 46068, {84, 99 * kKiB, 1536, 16}, {696, 150, 37.4}},
      {"RTX-A6000", 86, 49140, {84, 99 * kKiB, 1536, 16}, {768, 155, 38.7}},
      {"RTX-4090", 89, 24564, {128, 99 * kKiB, 1536, 24}, {1008, 165, 82.6}},
      {"L4", 89, 23034, {58, 99 * kKiB, 1536, 24}, {300, 121, 30.3}},
      {"L40S", 89, 46068, {142, 99 * kKiB, 1536, 24}, {864, 362, 91.6}},
      {"H100", 90, 81559, {132, 227 * kKiB, 2048, 32}, {3350, 989, 67}},
      {"H200", 90, 143771, {132, 227 * kKiB, 2048, 32}, {4800, 989, 67}},
      {"B200", 100, 183359, {148, 227 * kKiB, 2048, 32}, {7700, 2250, 75}},
      {"RTX-5090", 120, 32607, {170, 99 * kKiB, 1536, 24}, {1792, 210, 105}},
      {"RTX-PRO-6000",
       120,
       97887,
       {188, 99 * kKiB, 1536, 24},
       {1792, 504, 125}},
  }};
  return cards;
}

const Card &quipc::target::getDefaultCard() {
  static const Card &card =
      *std::ranges::find(listCards(), "H100", &Card::name);
  return card;
}

static std::string simplify(std::string_view name) {
  std::string letters;
  for (unsigned char letter : name)
    if (std::isalnum(letter))
      letters += static_cast<char>(std::tolower(letter));
  return letters;
}

static std::optional<unsigned> parseCapability(std::string_view name) {
  if (!name.starts_with("sm"))
    return std::nullopt;
  unsigned capability = 0;
  auto [end, error] = std::from_chars(name.begin() + 2, name.end(), capability);
  if (error != std::errc() || end != name.end() ||
      capability < kLeastCapability)
    return std::nullopt;
  return capability;
}

std::optional<Card> quipc::target::findCard(std::string_view name) {
  std::string wanted = simplify(name);
  for (const Card &card : listCards())
    if (simplify(card.name) == wanted)
      return card;
  std::optional<unsigned> capability = parseCapability(wanted);
  if (!capability)
    return std::nullopt;
  Card nearest = std::ranges::min(listCards(), {}, [&](const Card &card) {
    return std::pair(card.capability / 10 != *capability / 10,
                     std::abs(int64_t{card.capability} - *capability));
  });
  if (nearest.capability != *capability) {
    nearest.name = "sm_" + std::to_string(*capability);
    nearest.capability = *capability;
  }
  return nearest;
}
