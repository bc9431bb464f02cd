/* Runs a model's self-test, and then the calls that it is sent. run_on_qemu.py writes model_under_test.h. */
#include "ethosu_driver.h"
#include "model_under_test.h"

#define RECEIVE(pointer, size) receive(pointer, size);
#define SEND(pointer, size) send('O', pointer, size);

static int run_without_blocking(void) {
    MODEL(job_t) job;
    int result = MODEL(start)(&job);
    if (result != MACRO(OK)) return result;
    while ((result = MODEL(wait)(&job, false)) == MACRO(BUSY)) continue;
    return result;
}

int main(void) {
#ifdef CALLER_MEMORY
    __attribute__((aligned(32))) static uint8_t arena[MACRO(ARENA_SIZE)], fast[MACRO(FAST_SCRATCH_SIZE) + 32];
    if (MODEL(run)() != MACRO(BAD_MEMORY)) return 2;
    if (MODEL(set_arena)(arena, sizeof arena - 1) != MACRO(BAD_MEMORY)) return 2;
    if (MODEL(set_fast_scratch)(fast + 16, MACRO(FAST_SCRATCH_SIZE)) != MACRO(BAD_MEMORY)) return 2;
    if (MODEL(set_arena)(arena, sizeof arena) || MODEL(set_fast_scratch)(fast, sizeof fast)) return 2;
#endif
    for (;;) {
        char command;
        int32_t result = 0;
        send('?', NULL, 0);
        receive(&command, 1);
        if (command == 'q') return 0;
        if (command == 'r') MODEL(reset)();
#if MACRO(HAS_SELF_TEST)
        if (command == 't') result = MODEL(self_test)();
#endif
        if (command == 'b' || command == 'a') {
            FOR_INPUTS(RECEIVE)
            result = command == 'b' ? MODEL(run)() : run_without_blocking();
            FOR_OUTPUTS(SEND)
        }
        send('R', &result, sizeof result);
    }
}
