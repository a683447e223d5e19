/* A stand-in GPU is a folder of files that each hold a number, so all processes see one device. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long long get(int gpu, const char *key, long long otherwise) {
  char path[512];
  snprintf(path, sizeof path, "%s/%d/%s", getenv("STAND_IN"), gpu, key);
  FILE *file = fopen(path, "r");
  if (file) {
    if (fscanf(file, "%lld", &otherwise) != 1) abort();
    fclose(file);
  }
  return otherwise;
}

/* Fails for a process that may not write the folder, as a driver does without privilege. */
static int put(int gpu, const char *key, long long value) {
  char path[512], draft[520];
  snprintf(path, sizeof path, "%s/%d/%s", getenv("STAND_IN"), gpu, key);
  snprintf(draft, sizeof draft, "%s.new", path);
  FILE *file = fopen(draft, "w");
  if (!file) return -1;
  fprintf(file, "%lld\n", value);
  fclose(file);
  return rename(draft, path);
}

static int count(void) {
  int gpus = 0;
  while (get(gpus, "cap", -1) >= 0) gpus++;
  return gpus;
}

#define GPU ((int)(intptr_t)device - 1)
#define HANDLE(gpu) ((void *)(intptr_t)((gpu) + 1))
/* Takes `delay_us`, and fails with the code in `KEY_error`. */
#define ENTER(key)                                                    \
  usleep(get(GPU, "delay_us", 0));                                    \
  if (get(GPU, key "_error", 0)) return get(GPU, key "_error", 0)
