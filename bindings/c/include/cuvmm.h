// cuvmm: one CUDA memory allocator for each device in the process. Link with -lcuvmm.
//
// A device's allocator is made at its first use, with the settings in CUVMM_CONF. Any thread can
// call any function, with or without a current context. A `stream` is a cudaStream_t or CUstream of
// the device's primary context, and null is the legacy default stream. An output that is not
// wanted may be null.
//
// Generated from the Rust source: UPDATE_HEADER=1 cargo test -p cuvmm-c

#ifndef CUVMM_H
#define CUVMM_H

#include <stddef.h>
#include <stdint.h>

// As a `device`: that of this thread's context, or 0 if it has none.
#define CUVMM_CURRENT_DEVICE -1

// Each `device` is below this. A later version may raise it.
#define CUVMM_MAX_DEVICES 64

// Its blocks can be exported, and registered with NCCL.
#define CUVMM_POOL_EXPORTABLE 1

// Its memory is RDMA-capable, or there is an error.
#define CUVMM_POOL_RDMA_REQUIRED 2

// Its memory is RDMA-capable for as long as the driver will have that.
#define CUVMM_POOL_RDMA_PREFERRED 4

// Its free chunks stay where they are, even when others run short.
#define CUVMM_POOL_KEEP_IN_PLACE 8

// A sleeping pool's contents go to pinned host memory, and are back after waking.
#define CUVMM_CONTENTS_SAVE 1

// They are undefined after waking.
#define CUVMM_CONTENTS_DISCARD 2

// How a call went. Later versions may add kinds of failure.
enum cuvmm_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  CUVMM_OK = 0,
  // The request doesn't fit on the device or under the limit.
  CUVMM_OUT_OF_MEMORY = 1,
  // A pointer, stream, pool, name or setting is wrong. Nothing has changed.
  CUVMM_INVALID_ARGUMENT = 2,
  // There is no driver, no such device or no path to it, the device or the backend can't do it,
  // or this is the child of a fork.
  CUVMM_UNAVAILABLE = 3,
  // A capture, or the lack of one, stands in the way.
  CUVMM_CAPTURE_CONFLICT = 4,
  // A driver call failed.
  CUVMM_DRIVER_ERROR = 5,
  // A file could not be written.
  CUVMM_FILE_ERROR = 6,
  // A bug in cuvmm.
  CUVMM_INTERNAL_ERROR = 7,
  // The pool must be woken first.
  CUVMM_ASLEEP = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum cuvmm_status cuvmm_status;
#else
typedef int32_t cuvmm_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What a record is about. Later versions may add kinds, which a visitor should skip.
enum cuvmm_record_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // A run of addresses with memory behind it, for requests up to 1 MiB. Its blocks come next.
  CUVMM_SMALL_SEGMENT = 0,
  // The same for larger requests.
  CUVMM_LARGE_SEGMENT = 1,
  CUVMM_BLOCK_ALLOCATED = 2,
  // Freed, while another stream or a graph may still use it.
  CUVMM_BLOCK_PENDING_FREE = 3,
  CUVMM_BLOCK_FREE = 4,
  CUVMM_HISTORY_ALLOC = 5,
  CUVMM_HISTORY_FREE_REQUESTED = 6,
  CUVMM_HISTORY_FREE_COMPLETED = 7,
  CUVMM_HISTORY_MAP = 8,
  CUVMM_HISTORY_UNMAP = 9,
  CUVMM_HISTORY_OUT_OF_MEMORY = 10,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum cuvmm_record_kind cuvmm_record_kind;
#else
typedef int32_t cuvmm_record_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Hears of one chunk: with `is_mapped` 1 after it is mapped, and with 0 before it is unmapped.
typedef void (*cuvmm_chunk_observer)(void *context, int is_mapped, void *start, size_t bytes);

// A segment, a block or an entry of the history. A field that doesn't apply is 0. Later versions may
// add fields at the end.
typedef struct cuvmm_record {
  cuvmm_record_kind kind;
  // Whether the segments grow in place. If not, each is one cuMemAlloc.
  int is_expandable;
  uint64_t address;
  // The bytes of a segment, block or range, or those that the entry's request asked for.
  size_t size;
  // What was asked for a block.
  size_t requested_size;
  // What the device had free when a request failed.
  size_t device_free;
  void *stream;
  // The oldest handle that a segment's pool has, or 0.
  uint64_t pool;
  // An entry's microseconds since 1970.
  uint64_t time_us;
  // The label of a block or entry. It is valid during the call.
  const char *label;
} cuvmm_record;

// Gets one record, which is valid during the call.
typedef void (*cuvmm_record_visitor)(void *context, const struct cuvmm_record *record);

// Gets one statistic. The name is valid during the call.
typedef void (*cuvmm_stat_visitor)(void *context, const char *name, uint64_t value);

// The signature of cuvmm_ort_alloc.
typedef void *(*cuvmm_ort_alloc_function)(size_t bytes);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The kind of this thread's last failure. A call that succeeds doesn't change it.
cuvmm_status cuvmm_last_status(void);

// That failure in words, or "". The text is valid until this thread's next failure.
const char *cuvmm_last_error(void);

// The library's version, such as "1.2.3".
const char *cuvmm_version(void);

// How many devices there are. None is a failure that says why.
//
// # Safety
// `devices` must be writable.
cuvmm_status cuvmm_device_count(int *devices);

// Lets the kernels and copies of `peer` use all the memory of `device`, present and future.
// cudaDeviceEnablePeerAccess alone doesn't reach it.
cuvmm_status cuvmm_allow_peer(int device, int peer);

// Tells cuvmm of a stream that may use the blocks of others without allocating any. Freed memory
// then waits for its work too, before it goes to another stream or to the driver.
//
// # Safety
// `stream` must not be destroyed before cuvmm_forget_stream.
cuvmm_status cuvmm_introduce_stream(int device, void *stream);

// Must come before a stream that cuvmm has been given is destroyed: until then, cuvmm may record
// events on it at any time. It doesn't wait. The stream's blocks stay valid, and its queued work
// still holds back the reuse of memory. For a default or unknown stream it does nothing.
//
// It fails for a stream that is in a capture, which must then not be destroyed yet.
cuvmm_status cuvmm_forget_stream(void *stream);

// Makes a pool: blocks with chunks of their own, for cuvmm_pool_use, for graphs, or for both. Its
// handle is never 0, and never used again.
//
// `name`, of 1 to 256 bytes, is for errors and snapshots. `flags` are any of CUVMM_POOL_*. `limit`
// is the most physical bytes that it may hold, and SIZE_MAX is none.
//
// # Safety
// `name` must be a C string, and `pool` writable and not null.
cuvmm_status cuvmm_pool_create(int device,
                               const char *name,
                               uint32_t flags,
                               size_t limit,
                               uint64_t *pool);

// Gives the pool another handle, for another owner. The pool lasts while it has any, and each keeps
// the memory of the graphs that were captured through it.
//
// # Safety
// `other` must be writable, and not null.
cuvmm_status cuvmm_pool_duplicate(uint64_t pool, uint64_t *other);

// Ends a handle, whose graphs will not be launched again. Launches may still be queued on streams
// that cuvmm has been given, and must have run on any other.
//
// Live blocks outlast their pool. If it ends asleep, they have no memory and can only be freed.
cuvmm_status cuvmm_pool_destroy(uint64_t pool);

// Like cuvmm_pool_destroy, when launches may be queued on any stream. The memory comes back at the
// next trim, or when memory runs out, either of which then waits for the whole device.
cuvmm_status cuvmm_pool_abandon(uint64_t pool);

// Gives back the pool's free chunks, even if it is kept in place. It may wait for queued work.
//
// # Safety
// `released` must be writable.
cuvmm_status cuvmm_pool_trim(uint64_t pool, size_t *released);

// A pool's device, whether it is asleep, and whether its new chunks are RDMA-capable.
//
// # Safety
// The three must be writable.
cuvmm_status cuvmm_pool_describe(uint64_t pool, int *device, int *is_asleep, int *is_rdma_capable);

// Comes just before cudaStreamBeginCapture on `stream`. What is allocated in that capture, on any
// of its streams, is then from the pool. Until the end, no memory passes between the device's streams.
//
// What the graph allocates keeps its address, and stays out of everyone else's reach, until the pool
// is destroyed. A later graph of the pool may get what an earlier one has freed.
//
// # Safety
// `stream` must not be destroyed before cuvmm_forget_stream.
cuvmm_status cuvmm_pool_begin_capture(uint64_t pool,
                                      void *stream);

// Comes after cudaStreamEndCapture, whether that succeeded or not.
cuvmm_status cuvmm_pool_end_capture(uint64_t pool);

// Makes an empty buffer for work on `stream`, which can grow to `max_bytes` with no copy and at the same
// `pointer`. The maximum costs only addresses. It fails with CUVMM_UNAVAILABLE on the fallback.
//
// Memory comes `step_bytes` at a time, rounded up to granules, and from `pool` unless that is 0. A step
// of 0 is 1/64 of the maximum, up to 32 MiB. New bytes are undefined.
//
// # Safety
// `growable` must be writable and not null, and `pointer` writable. `stream` must be neither forgotten
// nor destroyed before the growable is.
cuvmm_status cuvmm_growable_create(int device,
                                   uint64_t pool,
                                   size_t max_bytes,
                                   size_t step_bytes,
                                   void *stream,
                                   uint64_t *growable,
                                   void **pointer);

// Sets its length. If that fails, the length and the contents are as they were. Within the capacity,
// growing makes no driver call, and only that is allowed while its stream is being captured.
//
// Shrinking gives back the steps above the new length, after the work that is queued on them, and the host
// doesn't wait. No graph that uses those bytes may be launched afterwards.
cuvmm_status cuvmm_growable_resize(uint64_t growable,
                                   size_t bytes);

// Makes its capacity at least `bytes`, and leaves its length.
cuvmm_status cuvmm_growable_reserve(uint64_t growable, size_t bytes);

// Puts memory behind a range above its length, such as one request's slot in a cache.
cuvmm_status cuvmm_growable_back(uint64_t growable, size_t offset, size_t bytes);

// Undoes that. A step goes back once no range needs it, as when the growable shrinks.
cuvmm_status cuvmm_growable_release(uint64_t growable, size_t offset, size_t bytes);

// Like cuvmm_record_stream, for a stream of its own device. That counts at each shrinking too.
//
// # Safety
// `stream` must not be destroyed before cuvmm_forget_stream.
cuvmm_status cuvmm_growable_record_stream(uint64_t growable, void *stream);

// Its device, and its length, capacity and step in bytes.
//
// # Safety
// The four must be writable.
cuvmm_status cuvmm_growable_describe(uint64_t growable,
                                     int *device,
                                     size_t *bytes,
                                     size_t *capacity,
                                     size_t *step_bytes);

// Frees it, as cuvmm_free frees a block.
cuvmm_status cuvmm_growable_destroy(uint64_t growable);

// Tells `observer` of the pool's chunks: at once of those that are mapped, and then of each change,
// a sleep and a waking too. The registration keeps the pool's terms in force until it is ended.
//
// # Safety
// `observer` runs on any thread, and holds up all growth. It must not throw, call cuvmm, or wait
// for a thread that may. `registration` must be writable, and not null.
cuvmm_status cuvmm_pool_observe(uint64_t pool,
                                cuvmm_chunk_observer observer,
                                void *context,
                                uint64_t *registration);

// The observer hears that every chunk is going, and then no more.
cuvmm_status cuvmm_end_observation(uint64_t registration);

// Until it is ended, or hidden by a later one, this use sends the thread's allocations on the pool's
// device to the pool. Those in a capture still come from the capture's pool. A `pool` of 0 hides
// all earlier uses.
//
// # Safety
// `handle` must be writable, and not null.
cuvmm_status cuvmm_pool_use(uint64_t pool,
                            uint64_t *handle);

// Ends a use, whichever thread began it.
cuvmm_status cuvmm_end_use(uint64_t handle);

// Until it is popped, or hidden by a later one, the label names this thread's allocations and frees
// in snapshots. That takes the setting `history`.
//
// # Safety
// `label` must be a C string.
cuvmm_status cuvmm_push_label(const char *label);

// Ends the label that this thread pushed last.
cuvmm_status cuvmm_pop_label(void);

// Gives a pool's physical memory back to the driver, and keeps its addresses. `contents` is
// CUVMM_CONTENTS_SAVE or CUVMM_CONTENTS_DISCARD. A second call changes nothing.
//
// It first waits for the device's primary context, and for the streams of other devices that cuvmm
// has been given, so it fails during a capture. From the call until the pool has woken, no other
// work may use its memory. Its blocks can be freed meanwhile.
//
// A failure loses no saved contents. It may leave the pool asleep with some memory still held.
cuvmm_status cuvmm_pool_sleep(uint64_t pool, int contents);

// Gives a sleeping pool its memory back. Its pointers, and the graphs that use them, then work as
// before. After a failure it is still asleep, has lost nothing, and can be woken later.
cuvmm_status cuvmm_pool_wake(uint64_t pool);

// Frees the pinned host memory that an earlier sleep has left for the next. The pool must be awake.
//
// # Safety
// `released` must be writable.
cuvmm_status cuvmm_pool_release_host_memory(uint64_t pool, size_t *released);

// Allocates `bytes` for work on `stream`, aligned to 512. It gives null on failure, and for 0 bytes.
//
// Work that is queued on `stream` may still be using the memory, so another stream must wait for
// `stream` before it uses the block. If `stream` is being captured, that must be into a pool.
//
// # Safety
// `stream` must not be destroyed before cuvmm_forget_stream.
void *cuvmm_allocate(int device,
                     size_t bytes,
                     void *stream);

// Frees a block, with work still queued on it or not. Null is no error.
//
// The block's own stream can reuse the memory at once, unless another was recorded. It goes to
// another stream, or back to the driver, only when all the device's streams that cuvmm has been
// given have run the work that they have now.
cuvmm_status cuvmm_free(void *pointer);

// Says that `stream`, of `device`, uses a block of another stream. After the free, not even the
// block's own stream reuses it before that work has run. A null `pointer` is no error, and an
// import may be named too.
//
// # Safety
// `stream` must not be destroyed before cuvmm_forget_stream.
cuvmm_status cuvmm_record_stream(void *pointer, int device, void *stream);

// The device that a live block or an import is on, and the bytes that were asked for.
//
// # Safety
// `device` and `bytes` must be writable.
cuvmm_status cuvmm_describe(void *pointer, int *device, size_t *bytes);

// Gives memory back to the driver until at most `target` bytes are held, or only those that live
// blocks and graphs need. It may wait for queued work. Users of cuvmm never need it for one another.
//
// # Safety
// `released` must be writable.
cuvmm_status cuvmm_trim(int device,
                        size_t target,
                        size_t *released);

// Marks a live block as seldom used, or with 0 takes the mark away. The next cuvmm_rebalance sends a
// cold block to the host, as far as the setting `overflow` allows. Null is no error.
cuvmm_status cuvmm_set_cold(void *pointer,
                            int is_cold);

// Waits for the device, and then changes the memory behind live blocks, which keep their addresses and
// contents. Those that have overflowed come back, cold ones go to the host, and the unused parts of
// chunks are freed. What is exported, observed or kept in place is left alone. It fails during a capture.
//
// No other thread may launch work meanwhile, and no library may have registered the memory unseen, as
// NCCL can. A failure loses no contents. After CUVMM_DRIVER_ERROR, some blocks may have no memory until
// a later call succeeds.
cuvmm_status cuvmm_rebalance(int device);

// Exports a block as a line of text and `count` file descriptors. It must be of an exportable pool, or
// have been allocated under the setting `exportable`. Send the descriptors over a Unix socket with
// SCM_RIGHTS. Both stay cuvmm's, and are valid until cuvmm_end_export.
//
// Until then the memory is not moved, reused or put to sleep, even after the block's free. An
// importer can read and write all that lies in the block's chunks, and nothing orders its work.
//
// # Safety
// The last four must be writable, and `handle` not null.
cuvmm_status cuvmm_export(void *pointer,
                          uint64_t *handle,
                          const char **description,
                          const int **descriptors,
                          size_t *count);

// Comes once the importers have finished, or have died. It closes the export's descriptors.
cuvmm_status cuvmm_end_export(uint64_t handle);

// Maps another process's export of the same device, for work on `stream`, and gives its pointer, or
// null. The descriptors must be in their order, and can be closed afterwards.
//
// # Safety
// `description` must be a C string, `descriptors` have `count` elements, and `bytes` be writable.
// `stream` must not be destroyed before cuvmm_forget_stream.
void *cuvmm_import(int device,
                   const char *description,
                   const int *descriptors,
                   size_t count,
                   void *stream,
                   size_t *bytes);

// Unmaps an import, once all the streams that cuvmm has been given, on any device, have run the work
// that they have now. It doesn't wait. It fails while another device is in a capture.
cuvmm_status cuvmm_end_import(void *pointer);

// Changes settings, from a text like that of CUVMM_CONF. If one is refused, none changes. The
// backend can be chosen only before the device's allocator has been made.
//
// # Safety
// `settings` must be a C string.
cuvmm_status cuvmm_configure(int device, const char *settings);

// Sets the most of the device's memory to hold, and trims what is above it. SIZE_MAX is no limit.
cuvmm_status cuvmm_set_limit(int device, size_t bytes);

// Every setting in force, or null on failure. The text is valid until this thread asks again.
const char *cuvmm_settings(int device);

// A line for each setting that was given and has no effect, or null on failure. It makes the device's
// allocator. The text is valid until this thread asks again.
const char *cuvmm_ignored_settings(int device);

// Why the device's allocator is on its fallback, "" if it is not, or null on failure. It makes that
// allocator. The text is valid until this thread asks again.
const char *cuvmm_fallback_reason(int device);

// Calls `visitor` for each segment and its blocks, lowest first, and then for the history, oldest
// first. All are as they were at one moment. No lock is held meanwhile.
//
// # Safety
// `visitor` must not throw.
cuvmm_status cuvmm_visit_snapshot(int device, cuvmm_record_visitor visitor, void *context);

// Writes a snapshot as a pickle in PyTorch's format, for its viewer and for `cuvmm replay`.
//
// # Safety
// `path` must be a C string.
cuvmm_status cuvmm_save_snapshot(int device, const char *path);

// One statistic, such as "reserved_bytes.all.peak". All are 0 for a device that has not been used.
//
// # Safety
// `name` must be a C string, and `value` writable.
cuvmm_status cuvmm_stat(int device, const char *name, uint64_t *value);

// Calls `visitor` for every statistic, as they were at one moment. No lock is held meanwhile.
//
// # Safety
// `visitor` must not throw.
cuvmm_status cuvmm_visit_stats(int device, cuvmm_stat_visitor visitor, void *context);

// Like cuvmm_visit_stats, for where the physical memory is now. Each byte is in one of "requested",
// "rounding", "pending", "partly_used", "kept_free" and "releasable".
//
// # Safety
// `visitor` must not throw.
cuvmm_status cuvmm_visit_breakdown(int device, cuvmm_stat_visitor visitor, void *context);

// Like cuvmm_visit_stats, for a pool's own, such as "reserved_bytes.peak".
//
// # Safety
// `visitor` must not throw.
cuvmm_status cuvmm_pool_visit_stats(uint64_t pool, cuvmm_stat_visitor visitor, void *context);

// Sets the peak of every statistic to its current value.
cuvmm_status cuvmm_reset_peak_stats(int device);

// Sets every total to 0.
cuvmm_status cuvmm_reset_accumulated_stats(int device);

// For `gpu_external_alloc`: allocates on the legacy default stream of the current device. With more
// than one device, use cuvmm_ort_alloc_for. These functions also write failures to standard error.
void *cuvmm_ort_alloc(size_t bytes);

// A function like cuvmm_ort_alloc that always allocates on `device`, or null on failure.
cuvmm_ort_alloc_function cuvmm_ort_alloc_for(int device);

// For `gpu_external_free`.
void cuvmm_ort_free(void *pointer);

// For `gpu_external_empty_cache`: trims every device.
void cuvmm_ort_empty_cache(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUVMM_H */
