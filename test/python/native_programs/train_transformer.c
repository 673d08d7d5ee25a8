/* Usage: train_transformer TOKENS STEPS CHECKPOINT. TOKENS holds raw batches.
 */

#include "transformer.h"

#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                            \
  if ((call) != QUIPC_OK)                                                      \
  return fprintf(stderr, "%s\n", transformer_last_error()), 1

int main(int argc, char **argv) {
  FILE *file = argc == 4 ? fopen(argv[1], "rb") : NULL;
  int64_t tokens[TRANSFORMER_INPUT_IDS_ELEMENTS];
  transformer_batch batch = {.input_ids_data = tokens, .labels_data = tokens};
  transformer_trainer *trainer;
  CHECK(transformer_create(NULL, NULL, &trainer));
  CHECK(transformer_set_seed(trainer, 7));
  CHECK(transformer_set_hyperparameter(trainer, 0, QUIPC_LR, 0.01));
  for (int step = 1; step <= atoi(argv[2]); ++step) {
    quipc_metrics metrics;
    if (fread(tokens, sizeof tokens, 1, file) != 1)
      return 1;
    CHECK(transformer_step(trainer, &batch, &metrics));
    printf("step %d loss %.17g\n", step, metrics.loss);
  }
  CHECK(transformer_save_checkpoint(trainer, argv[3], NULL));
  transformer_destroy(trainer);
  return 0;
}
