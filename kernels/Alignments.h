// `quip.sum_alignments`, on the CPU or a GPU. The prelude comes first.

namespace quipc::alignments {

/// `team` threads share one sequence.
template <typename Real>
void sum(const Real *scores, const bool *maySkip, Real *sums, i64 frames,
         i64 places, int member, int team) {
  const Real never = floatOfBits(0xFF800000);
  for (i64 place = member; place < places; place += team)
    sums[place] = place < 2 ? 0 : never;
  for (i64 frame = 1; frame < frames;
       ++frame, scores += places, sums += places) {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
    for (i64 place = member; place < places; place += team) {
      Real ways[3], most = never, total = 0;
      for (int back = 0; back < 3; ++back) {
        bool exists = back <= place && (back < 2 || maySkip[place]);
        ways[back] = exists ? sums[place - back] + scores[place - back] : never;
        most = ways[back] > most ? ways[back] : most;
      }
      most = most == never ? 0 : most;
      for (Real way : ways)
        total += math::exp(way - most);
      sums[places + place] = math::log(total) + most;
    }
  }
}

} // namespace quipc::alignments
