// A libcublas with the general products, which checks their arguments as the manual describes.
#include <cublas_api.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "device.h"

struct cublasContext { CUstream stream = nullptr; void *workspace = nullptr; };

// A batch of column-major matrices, each `rows` by `columns` after its `operation`
struct Matrices {
    const void *start;
    cudaDataType type;
    cublasOperation_t operation;
    long rows, columns, pitch, stride;

    size_t itemsize() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }
    bool is_valid() const {
        return pitch >= std::max(operation ? columns : rows, 1l) && stride >= 0;
    }
    char *at(long batch, long row, long column) const {
        const long within = operation ? column + row * pitch : row + column * pitch;
        return (char *)start + (batch * stride + within) * itemsize();
    }
    void require_whole(long batch) const {
        require((size_t)start % itemsize() == 0, "a matrix must be aligned to its elements");
        require_allocated((size_t)start,
            at(batch - 1, rows - 1, columns - 1) - at(0, 0, 0) + itemsize());
    }
};

// TF32 and bfloat16 are float32 with the last 13 or 16 bits rounded away.
static unsigned rounded(float x, int dropped) {
    unsigned bits;
    memcpy(&bits, &x, 4);
    return (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
}

static double load(const char *at, cudaDataType type, bool is_tf32) {
    if (type == CUDA_R_64F) return *(double *)at;
    if (type == CUDA_R_16F) return *(_Float16 *)at;
    const unsigned bits = type == CUDA_R_16BF ? *(unsigned short *)at << 16
                          : is_tf32           ? rounded(*(float *)at, 13)
                                              : *(unsigned *)at;
    float value;
    return memcpy(&value, &bits, 4), value;
}

static void store(char *at, cudaDataType type, double value) {
    if (type == CUDA_R_64F) *(double *)at = value;
    else if (type == CUDA_R_32F) *(float *)at = value;
    else if (type == CUDA_R_16F) *(_Float16 *)at = value;
    else *(unsigned short *)at = rounded(value, 16) >> 16;
}

#define OK(...) { __VA_ARGS__; return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) OK(*handle = new cublasContext)
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) OK(*handle = {stream})
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) OK()
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *start, size_t size) {
    if ((size_t)start % 256) return CUBLAS_STATUS_INVALID_VALUE;
    OK(require_allocated((size_t)start, size), handle->workspace = start)
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
    int n, int k, const void *alpha, const void *a, cudaDataType a_type, int lda,
    long long a_stride, const void *b, cudaDataType b_type, int ldb, long long b_stride,
    const void *beta, void *c, cudaDataType c_type, int ldc, long long c_stride, int batch,
    cublasComputeType_t compute, cublasGemmAlgo_t) {
    const Matrices left{a, a_type, a_operation, m, k, lda, a_stride};
    const Matrices right{b, b_type, b_operation, k, n, ldb, b_stride};
    const Matrices out{c, c_type, CUBLAS_OP_N, m, n, ldc, c_stride};
    const bool is_double = compute == CUBLAS_COMPUTE_64F;
    const bool is_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    require(handle->workspace, "without a workspace, cuBLAS allocates");
    require(std::min({m, n, k, batch}) > 0, "what an empty product does is not specified");
    require(left.is_valid() && right.is_valid() && out.is_valid(),
        "leading dimensions have limits");
    require(a_type == b_type && is_double == (a_type == CUDA_R_64F), "the types must agree");
    require(c_type == a_type || (left.itemsize() == 2 && c_type == CUDA_R_32F),
        "C's type must fit");
    const cudaDataType scalar = is_double ? CUDA_R_64F : CUDA_R_32F;
    const double scale = load((char *)alpha, scalar, false);
    const double kept = load((char *)beta, scalar, false);
    OK(enqueue(handle->stream, [=] {
        for (const Matrices &x : {left, right, out}) x.require_whole(batch);
        for (long item = 0; item < (long)batch * m * n; item++) {
            const long z = item / m / n, i = item % m, j = item / m % n;
            double sum = 0;
            for (long p = 0; p < k; p++)
                sum += load(left.at(z, i, p), a_type, is_tf32) *
                    load(right.at(z, p, j), b_type, is_tf32);
            char *result = out.at(z, i, j);
            store(result, c_type, scale * sum + (kept ? kept * load(result, c_type, false) : 0));
        }
    }))
}

cublasStatus_t cublasGemmEx(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
    int n, int k, const void *alpha, const void *a, cudaDataType a_type, int lda, const void *b,
    cudaDataType b_type, int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
    cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(
        handle, a_operation, b_operation, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
        beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
