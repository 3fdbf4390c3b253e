// Usage: peak THREADS SECONDS. Prints the float32 operations a second that multiply-adds reach.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Enough independent chains to hide the latency of every unit, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
enum { TURNS = 100000 };  // between looks at the clock

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

typedef struct {
    pthread_t thread;
    double deadline;
    double operations;
} Task;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void multiply_add(void) {
    volatile float opaque = 0.5f;  // keeps the compiler from working out or dropping the result
    vector half = (vector){0} + opaque, chains[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = half + (float)chain;
    for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 24
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * half + half;
    }
    for (int chain = 0; chain < CHAINS; chain++)
        for (int lane = 0; lane < LANES; lane++) opaque = chains[chain][lane];
}

static void *work(void *argument) {
    Task *task = argument;
    do {  // at least once, though a busy machine may start the thread after its deadline
        multiply_add();
        task->operations += 2.0 * LANES * CHAINS * TURNS;
    } while (now() < task->deadline);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return EXIT_FAILURE;
    int threads = atoi(argv[1]);
    Task tasks[threads];
    double start = now(), operations = 0;
    for (int i = 0; i < threads; i++) {
        tasks[i] = (Task){.deadline = start + atof(argv[2])};
        if (pthread_create(&tasks[i].thread, NULL, work, &tasks[i])) return EXIT_FAILURE;
    }
    for (int i = 0; i < threads; i++) {
        pthread_join(tasks[i].thread, NULL);
        operations += tasks[i].operations;
    }
    printf("%.0f\n", operations / (now() - start));
}
