/* Passes each job to the emulator, over stdout and stdin. It is as strict as a board with a data cache: the NPU sees
   only what was cleaned, and the CPU sees the NPU's results only once it has invalidated them. */
#include "ethosu_driver.h"

#include <stdio.h>
#include <stdlib.h>

enum { WEIGHTS, SCRATCH, FAST_SCRATCH, REGIONS };

static struct ethosu_driver {
    bool is_reserved, is_running;
    int polls_left;
} npu;

static void require(bool holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "driver: %s\n", fault);
    exit(1);
}

void send(char tag, const void *data, size_t size) {
    const uint32_t length = (uint32_t)size;
    putchar(tag);
    fwrite(&length, sizeof length, 1, stdout);
    if (size) fwrite(data, 1, size, stdout);
    fflush(stdout);
}

void receive(void *data, size_t size) { require(fread(data, 1, size, stdin) == size, "the emulator has gone"); }

void clean_cache(const void *address, size_t size) {
    require((uintptr_t)address % 32 == 0 && size % 32 == 0, "an area shares a cache line with its neighbour");
    send('@', &address, sizeof address);
    send('C', address, size);
}

void invalidate_cache(void *address, size_t size) {
    require(!npu.is_running, "the results were read while the NPU ran");
    send('@', &address, sizeof address);
    send('V', NULL, 0);
    receive(address, size);
}

struct ethosu_driver *ethosu_reserve_driver(void) {
    require(!npu.is_reserved, "the driver was not released");
    npu.is_reserved = true;
    return &npu;
}

void ethosu_release_driver(struct ethosu_driver *driver) {
    require(driver == &npu && npu.is_reserved && !npu.is_running, "the driver cannot be released now");
    npu.is_reserved = false;
}

int ethosu_invoke_async(struct ethosu_driver *driver, const void *payload, int size, uint64_t *bases,
                        const size_t *sizes, int count, void *user_arg) {
    (void)user_arg;
    require(driver == &npu && npu.is_reserved && !npu.is_running, "the driver is not free");
    require(count == REGIONS && (uintptr_t)payload % 16 == 0, "the payload is not aligned, or a region is missing");
    for (int region = 0; region < REGIONS; region++) {
        const void *const base = (const void *)(uintptr_t)bases[region];
        require(bases[region] % 16 == 0, "a region is not aligned");
        if (region == WEIGHTS) {
            send('W', base, sizes[region]);
        } else if (sizes[region]) {
            send('@', &base, sizeof base);
            send((char)('0' + region), NULL, 0);
        }
    }
    send('N', payload, (size_t)size);
    npu.is_running = true;
    npu.polls_left = 2;
    return 0;
}

int ethosu_wait(struct ethosu_driver *driver, bool block) {
    require(driver == &npu && npu.is_running, "nothing is running");
    if (!block && npu.polls_left--) return 1;
    npu.is_running = false;
    return 0;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int size, uint64_t *bases, const size_t *sizes,
                     int count, void *user_arg) {
    return ethosu_invoke_async(driver, payload, size, bases, sizes, count, user_arg) ? -1 : ethosu_wait(driver, true);
}
