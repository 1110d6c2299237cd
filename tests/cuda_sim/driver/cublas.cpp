// cuBLAS. A matmul is counted as a launch, and its values come from the operator's CPU kernel. So
// what describes one is accepted unread, and cuBLAS's own checks are not made.
#include "sim.h"

#define DESCRIBES(name) \
  int name() { return 0; }

// No two handles are the same, since torch keeps a workspace for each.
static std::atomic<sim::Address> handles_created = 0;

#define CREATES(name)                     \
  int name(sim::Address *handle) {        \
    *handle = ++handles_created;          \
    return 0;                             \
  }

#define LAUNCHES(name) \
  int name() { return sim::launch_library_kernel(#name); }

extern "C" {

CREATES(cublasCreate_v2)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

DESCRIBES(cublasDestroy_v2)
DESCRIBES(cublasSetMathMode)
DESCRIBES(cublasSetPointerMode_v2)
DESCRIBES(cublasSetStream_v2)
DESCRIBES(cublasSetWorkspace_v2)
DESCRIBES(cublasLtMatmulDescDestroy)
DESCRIBES(cublasLtMatmulDescSetAttribute)
DESCRIBES(cublasLtMatmulPreferenceDestroy)
DESCRIBES(cublasLtMatmulPreferenceSetAttribute)
DESCRIBES(cublasLtMatrixLayoutDestroy)
DESCRIBES(cublasLtMatrixLayoutSetAttribute)

LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasCdotc_v2)
LAUNCHES(cublasCdotu_v2)
LAUNCHES(cublasZdotc_v2)
LAUNCHES(cublasZdotu_v2)

// For each of fp32, fp64 and their complex forms.
#define MATMULS(type)                            \
  LAUNCHES(cublas##type##gemm_v2)                \
  LAUNCHES(cublas##type##gemmStridedBatched)     \
  LAUNCHES(cublas##type##gemv_v2)
MATMULS(S)
MATMULS(D)
MATMULS(C)
MATMULS(Z)

size_t cublasLtGetVersion() { return 130100; }

int cublasGetMathMode(void *, int *mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void *, int *mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *, int *algorithms_found) {
  *algorithms_found = 1;
  return 0;
}
}
