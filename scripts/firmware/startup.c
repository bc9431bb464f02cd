/* The least that starts newlib on a Cortex-M55. */
#include <stdint.h>

#define CPACR (*(volatile uint32_t *)0xe000ed88)
#define FPU_ACCESS (0xfu << 20)

void _start(void);

static void reset(void) {
    CPACR |= FPU_ACCESS;
    __asm__ volatile("dsb\n\tisb");
    _start();
}

/* The first stack is at the end of the ITCM. newlib then asks QEMU where its own should be. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack;
    void (*reset)(void);
} vectors = {0x80000, reset};
