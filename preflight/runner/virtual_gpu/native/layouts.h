/* Where CUDA 12 and 13 keep the fields that are filled in here. Tests compare these with NVIDIA's headers. */
#ifndef PREFLIGHT_LAYOUTS_H
#define PREFLIGHT_LAYOUTS_H

#include <stddef.h>

enum { PROPERTIES_BYTES_12 = 1032, PROPERTIES_BYTES_13 = 1008, PROPERTIES_UUID_OFFSET = 256, PROPERTIES_MEMORY_OFFSET = 288 };

/* Of cudaDeviceProp: FIELD(name, type, offset in 12, offset in 13, the cudaDeviceAttr with the same value). */
#define PROPERTIES(FIELD) \
    FIELD(sharedMemPerBlock, size_t, 296, 296, 8) \
    FIELD(regsPerBlock, int, 304, 304, 12) \
    FIELD(warpSize, int, 308, 308, 10) \
    FIELD(maxThreadsPerBlock, int, 320, 320, 1) \
    FIELD(maxThreadsDim[0], int, 324, 324, 2) \
    FIELD(maxThreadsDim[1], int, 328, 328, 3) \
    FIELD(maxThreadsDim[2], int, 332, 332, 4) \
    FIELD(maxGridSize[0], int, 336, 336, 5) \
    FIELD(maxGridSize[1], int, 340, 340, 6) \
    FIELD(maxGridSize[2], int, 344, 344, 7) \
    FIELD(major, int, 360, 360, 75) \
    FIELD(minor, int, 364, 364, 76) \
    FIELD(multiProcessorCount, int, 388, 384, 16) \
    FIELD(unifiedAddressing, int, 604, 588, 41) \
    FIELD(memoryBusWidth, int, 612, 592, 37) \
    FIELD(l2CacheSize, int, 616, 596, 38) \
    FIELD(maxThreadsPerMultiProcessor, int, 624, 604, 39) \
    FIELD(sharedMemPerMultiprocessor, size_t, 640, 624, 81) \
    FIELD(regsPerMultiprocessor, int, 648, 632, 82) \
    FIELD(managedMemory, int, 652, 636, 83) \
    FIELD(cooperativeLaunch, int, 688, 668, 95) \
    FIELD(sharedMemPerBlockOptin, size_t, 696, 672, 97) \
    FIELD(maxBlocksPerMultiProcessor, int, 712, 688, 106)

/* CUDA 13 adds reserved bytes to cudaPointerAttributes under the same function name, so only these are written. */
struct pointer_attributes {
    int type, device;
    void *devicePointer, *hostPointer;
};

/* The start of cudaFuncAttributes. */
struct function_attributes {
    size_t sharedSizeBytes, constSizeBytes, localSizeBytes;
    int maxThreadsPerBlock, numRegs, ptxVersion, binaryVersion, cacheModeCA, maxDynamicSharedSizeBytes;
};

/* cublasLtMatmulHeuristicResult_t */
struct matmul_heuristic {
    char algo[64];
    size_t workspaceSize;
    int state;
    float wavesCount;
    int reserved[4];
};

#endif
