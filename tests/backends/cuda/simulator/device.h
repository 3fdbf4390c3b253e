// What the simulated libraries share.
#pragma once
#include <cuda.h>

#include <functional>

// Puts work in a stream, or in its graph during a capture.
void enqueue(CUstream stream, std::function<void()> work);

// Both end the process, since no test may pass over a broken rule.
void require(bool holds, const char *rule);
void require_allocated(CUdeviceptr start, size_t size);

extern "C" void count(const char *event);
