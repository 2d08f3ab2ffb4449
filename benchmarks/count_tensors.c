/* Counts the bytes of a process's live CPU tensors, as an LD_PRELOAD library for glibc.
 *
 * torch takes them all from posix_memalign with an alignment of 64, which little else asks for.
 * Each block gets a header, whose last word stands where glibc keeps the size of its own blocks.
 */
#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define ALIGNMENT 64
#define MARK UINT64_C(0xfeedfacecafef00d)

void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

static atomic_llong live, peak;

int posix_memalign(void **result, size_t alignment, size_t size) {
  size_t header = alignment == ALIGNMENT ? ALIGNMENT : 0;
  char *block = __libc_memalign(alignment, size + header);
  if (!block) return ENOMEM;
  *result = block + header;
  if (header) {
    uint64_t *words = *result;
    words[-1] = MARK;
    words[-2] = size;
    long long now = live += size, seen = peak;
    while (now > seen && !atomic_compare_exchange_weak(&peak, &seen, now)) continue;
  }
  return 0;
}

void free(void *pointer) {
  uint64_t *words = pointer;
  if (pointer && words[-1] == MARK) {
    words[-1] = 0;
    live -= words[-2];
    pointer = (char *)pointer - ALIGNMENT;
  }
  __libc_free(pointer);
}

/* Returns the most bytes that were live since the last call. */
long long take_peak(void) { return atomic_exchange(&peak, live); }
