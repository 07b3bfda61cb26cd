// What only a C caller can do: null arguments, visitors, and statuses by name.

#include <cuvmm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define EXPECT(condition)                                                       \
  if (!(condition)) {                                                           \
    fprintf(stderr, "%d: %s (%s)\n", __LINE__, #condition, cuvmm_last_error()); \
    exit(1);                                                                    \
  }

static uint64_t stat_of(const char* name) {
  uint64_t value = 0;
  EXPECT(cuvmm_stat(0, name, &value) == CUVMM_OK);
  return value;
}

static void compare_stat(void* count, const char* name, uint64_t value) {
  EXPECT(stat_of(name) == value);
  *(int*)count += 1;
}

static void write_record(void* text, const cuvmm_record* record) {
  const char* label = record->label == NULL ? "" : record->label;
  sprintf(strchr((char*)text, 0), "%d:%zu%s ", (int)record->kind, record->size / MIB, label);
}

static void blocks(void) {
  int device = -1, stats = 0;
  size_t bytes = 0;
  char* block = (char*)cuvmm_allocate(CUVMM_CURRENT_DEVICE, 3 * MIB, NULL);
  EXPECT(block != NULL && (uintptr_t)block % 512 == 0);
  EXPECT(cuvmm_describe(block, &device, &bytes) == CUVMM_OK && device == 0 && bytes == 3 * MIB);
  EXPECT(cuvmm_visit_stats(0, compare_stat, &stats) == CUVMM_OK && stats > 100);

  EXPECT(cuvmm_free(block + 512) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_free(&device) == CUVMM_INVALID_ARGUMENT);
  EXPECT(stat_of("requested_bytes.all.current") == 3 * MIB);
  EXPECT(cuvmm_free(block) == CUVMM_OK);
  EXPECT(cuvmm_free(block) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_free(NULL) == CUVMM_OK && cuvmm_last_status() == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_trim(0, 0, &bytes) == CUVMM_OK && bytes == 8 * MIB);
}

static void snapshot(void) {
  char text[256] = "";
  void* block;
  EXPECT(cuvmm_configure(0, "history:10") == CUVMM_OK);
  EXPECT(cuvmm_push_label("weights") == CUVMM_OK);
  block = cuvmm_allocate(0, 3 * MIB, NULL);
  EXPECT(cuvmm_pop_label() == CUVMM_OK);
  EXPECT(cuvmm_visit_snapshot(0, write_record, text) == CUVMM_OK);
  EXPECT(strcmp(text, "1:8 2:3weights 4:5 8:8 5:3weights ") == 0);
  EXPECT(cuvmm_free(block) == CUVMM_OK);
}

static void count_mapped(void* total, int is_mapped, void* start, size_t bytes) {
  EXPECT(start != NULL);
  *(size_t*)total = is_mapped ? *(size_t*)total + bytes : *(size_t*)total - bytes;
}

static void pools(void) {
  uint64_t pool, other, use, registration, exported;
  size_t mapped = 0, count, bytes;
  const char* description;
  const int* descriptors;
  void *block, *imported;
  EXPECT(cuvmm_pool_create(0, NULL, 0, SIZE_MAX, &pool) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pool_create(0, "a", 16, SIZE_MAX, &pool) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pool_create(0, "a", CUVMM_POOL_EXPORTABLE, SIZE_MAX, &pool) == CUVMM_OK);
  EXPECT(cuvmm_pool_observe(pool, count_mapped, &mapped, &registration) == CUVMM_OK);
  EXPECT(cuvmm_pool_use(pool, &use) == CUVMM_OK);
  block = cuvmm_allocate(0, 16 * MIB, NULL);
  EXPECT(mapped == 16 * MIB);

  EXPECT(cuvmm_pool_sleep(pool, 0) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pool_sleep(pool, CUVMM_CONTENTS_SAVE) == CUVMM_OK && mapped == 0);
  EXPECT(cuvmm_allocate(0, 1, NULL) == NULL && cuvmm_last_status() == CUVMM_ASLEEP);
  EXPECT(cuvmm_pool_wake(pool) == CUVMM_OK && mapped == 16 * MIB);
  EXPECT(cuvmm_end_use(use) == CUVMM_OK && cuvmm_end_use(use) == CUVMM_INVALID_ARGUMENT);

  EXPECT(cuvmm_export(block, &exported, &description, &descriptors, &count) == CUVMM_OK);
  imported = cuvmm_import(0, description, descriptors, count, NULL, &bytes);
  EXPECT(imported != NULL && imported != block && bytes == 16 * MIB && count == 2);
  EXPECT(cuvmm_free(imported) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_end_import(imported) == CUVMM_OK && cuvmm_end_import(imported) != CUVMM_OK);
  EXPECT(cuvmm_end_export(exported) == CUVMM_OK && cuvmm_end_export(exported) != CUVMM_OK);

  EXPECT(cuvmm_end_observation(registration) == CUVMM_OK && mapped == 0);
  EXPECT(cuvmm_pool_duplicate(pool, &other) == CUVMM_OK && cuvmm_pool_destroy(pool) == CUVMM_OK);
  EXPECT(cuvmm_pool_destroy(pool) != CUVMM_OK && cuvmm_pool_destroy(other) == CUVMM_OK);
  EXPECT(cuvmm_free(block) == CUVMM_OK);
}

static void failures(void) {
  EXPECT(cuvmm_allocate(0, SIZE_MAX, NULL) == NULL && cuvmm_last_status() == CUVMM_OUT_OF_MEMORY);
  EXPECT(strstr(cuvmm_last_error(), "out of memory on device 0") != NULL);
  EXPECT(cuvmm_allocate(-2, 1, NULL) == NULL && cuvmm_last_status() == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_allocate(63, 1, NULL) == NULL && cuvmm_last_status() == CUVMM_UNAVAILABLE);
  EXPECT(cuvmm_settings(CUVMM_MAX_DEVICES) == NULL && cuvmm_ort_alloc_for(64) == NULL);
  EXPECT(cuvmm_stat(0, "no such thing", NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pop_label() == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pool_end_capture(0) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_save_snapshot(0, "") == CUVMM_FILE_ERROR);
}

static void nulls(void) {
  EXPECT(cuvmm_configure(0, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_stat(0, NULL, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_push_label(NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_save_snapshot(0, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_visit_stats(0, NULL, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_visit_snapshot(0, NULL, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_pool_create(0, "a", 0, SIZE_MAX, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_export(NULL, NULL, NULL, NULL, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_import(0, NULL, NULL, 0, NULL, NULL) == NULL);
  EXPECT(cuvmm_import(0, "", NULL, 1, NULL, NULL) == NULL);
  EXPECT(cuvmm_introduce_stream(0, NULL) == CUVMM_OK);
  EXPECT(cuvmm_introduce_stream(CUVMM_MAX_DEVICES, NULL) == CUVMM_INVALID_ARGUMENT);
  EXPECT(cuvmm_device_count(NULL) == CUVMM_OK && cuvmm_trim(0, 0, NULL) == CUVMM_OK);
}

int main(void) {
  EXPECT(cuvmm_last_status() == CUVMM_OK && *cuvmm_last_error() == 0);
  EXPECT(cuvmm_configure(0, "chunk_size:8MiB") == CUVMM_OK);
  blocks();
  snapshot();
  pools();
  failures();
  nulls();
  puts("done");
  return 0;
}
