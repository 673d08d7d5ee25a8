/* Trains the model of ../export_classifier.py to tell which quadrant a point is
 * in, and saves a checkpoint. Usage: train CHECKPOINT_FOLDER */

#include "classifier.h"

#include <stdio.h>
#include <stdlib.h>

enum { Rows = CLASSIFIER_POINTS_DIM0, Steps = 200 };

static void check(quipc_status status) {
  if (status != QUIPC_OK) {
    fprintf(stderr, "error: %s\n", classifier_last_error());
    exit(EXIT_FAILURE);
  }
}

static float draw(void) { return 2 * (float)rand() / (float)RAND_MAX - 1; }

static void fill(float points[Rows][2], int64_t labels[Rows]) {
  for (int row = 0; row < Rows; ++row) {
    points[row][0] = draw();
    points[row][1] = draw();
    labels[row] = 2 * (points[row][0] > 0) + (points[row][1] > 0);
  }
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CHECKPOINT_FOLDER\n", argv[0]);
    return EXIT_FAILURE;
  }
  classifier_trainer *trainer;
  check(classifier_create(/*weights=*/NULL, /*options=*/NULL, &trainer));

  float points[Rows][2];
  int64_t labels[Rows];
  classifier_batch batch = {.points_data = points[0], .labels_data = labels};
  quipc_metrics metrics;
  for (int step = 1; step <= Steps; ++step) {
    double lr = 0.02 * (Steps + 1 - step) / Steps;
    check(classifier_set_hyperparameter(trainer, /*group=*/0, QUIPC_LR, lr));
    fill(points, labels);
    /* A step whose metrics are not asked for does not wait for the GPU. */
    int reports = step == 1 || step % 50 == 0;
    check(classifier_step(trainer, &batch, reports ? &metrics : NULL));
    if (reports)
      printf("step %d loss %.4f\n", step, metrics.loss);
  }

  fill(points, labels);
  check(classifier_evaluate(trainer, &batch, &metrics));
  printf("loss on new points %.4f\n", metrics.loss);
  check(classifier_save_checkpoint(trainer, argv[1], /*extra=*/NULL));
  classifier_destroy(trainer);
  return EXIT_SUCCESS;
}
