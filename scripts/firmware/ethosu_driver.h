/* The calls of the Ethos-U core driver that armc's C makes. driver.c stands in for them. */
#ifndef ETHOSU_DRIVER_H
#define ETHOSU_DRIVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int size, uint64_t *bases, const size_t *sizes,
                     int count, void *user_arg);
int ethosu_invoke_async(struct ethosu_driver *driver, const void *payload, int size, uint64_t *bases,
                        const size_t *sizes, int count, void *user_arg);
int ethosu_wait(struct ethosu_driver *driver, bool block);

/* What a board would add: its data cache, and here a line to the computer that emulates the NPU. */
void clean_cache(const void *address, size_t size);
void invalidate_cache(void *address, size_t size);
void send(char tag, const void *data, size_t size);
void receive(void *data, size_t size);

#ifdef __cplusplus
}
#endif

#endif
