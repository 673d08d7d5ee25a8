// The bytes of a .quip file, before its contents are verified.

#include "Model.h"
#include "quipc/Format/Verifier.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace quipc::test {
namespace {

std::string findFileDefect(const std::string &file) {
  std::string defect;
  bool isRead = fb::readArtifact(file.data(), file.size(), defect) != nullptr;
  EXPECT_EQ(isRead, defect.empty());
  return defect;
}

std::string withChecksum(std::string buffer) {
  XXH64_hash_t hash = XXH3_64bits(buffer.data(), buffer.size());
  return buffer.append(reinterpret_cast<const char *>(&hash), sizeof hash);
}

TEST(File, RefusesAChangeOfAnyByteAndSurvivesItWithARightChecksum) {
  fb::ArtifactT model = modelArtifact();
  model.code_objects[0]->binary = {1, 2, 3};
  std::string file = fb::packArtifact(model);
  auto reseal = [&] {
    return withChecksum(file.substr(0, file.size() - sizeof(XXH64_hash_t)));
  };
  ASSERT_EQ(reseal(), file);
  ASSERT_EQ(findFileDefect(file), "");
  for (char &byte : file) {
    for (char flipped : {'\x01', '\x08', '\xFF'}) {
      byte ^= flipped;
      ASSERT_NE(findFileDefect(file), "");
      findFileDefect(reseal());
      byte ^= flipped;
    }
  }
}

/// Lists one code object of a megabyte that many times.
std::string repeatCodeObject(size_t times) {
  flatbuffers::FlatBufferBuilder builder;
  std::vector<uint8_t> binary(1 << 20);
  std::vector objects(times, fb::CreateCodeObjectDirect(builder, &binary));
  auto listed = builder.CreateVector(objects);
  auto none = builder.CreateVector(std::vector<double>());
  auto plan = builder.CreateString("{}");
  fb::ArtifactBuilder artifact(builder);
  artifact.add_code_objects(listed);
  artifact.add_segments(none.o);
  artifact.add_tensors(none.o);
  artifact.add_index_checks(none.o);
  artifact.add_hyperparameters(none);
  artifact.add_kernels(none.o);
  artifact.add_programs(none.o);
  artifact.add_plan(plan);
  fb::FinishArtifactBuffer(builder, artifact.Finish());
  return withChecksum({builder.GetBufferPointer(),
                       builder.GetBufferPointer() + builder.GetSize()});
}

TEST(File, RefusesWhatWouldUnpackToMoreThanItsSize) {
  std::string damaged = "the .quip file is truncated or damaged";
  EXPECT_NE(findFileDefect(repeatCodeObject(1)), damaged);
  EXPECT_EQ(findFileDefect(repeatCodeObject(2)), damaged);
  EXPECT_EQ(findFileDefect(repeatCodeObject(200'000)), damaged);
}

} // namespace
} // namespace quipc::test
