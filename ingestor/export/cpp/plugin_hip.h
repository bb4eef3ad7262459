// The part of HIP's and HIPRTC's binary interface that the plugin uses, which is the same in ROCm 6 and 7.
// It is declared here because some packages of ROCm, such as conda-forge's, have the libraries and no headers.
#pragma once

#include <cstddef>

// The fields that selection reads, at their places in hipDeviceProp_tR0600.
struct HipProperties {
    char beforeMemory[288];
    size_t totalGlobalMem, sharedMemPerBlock;
    int regsPerBlock, warpSize;
    char beforeUnits[76];
    int multiProcessorCount;
    char beforeClock[216];
    int memoryClockRate, memoryBusWidth;
    char beforeArch[544];
    char gcnArchName[256];
    char rest[56];
};
static_assert(sizeof(HipProperties) == 1472 && offsetof(HipProperties, gcnArchName) == 1160);

constexpr int hipErrorOutOfMemory = 2;
constexpr int hipDeviceAttributePciChipId = 10020;
constexpr int hipStreamCaptureModeRelaxed = 2;
constexpr int hipFuncAttributeMaxThreadsPerBlock = 0, hipFuncAttributeSharedSizeBytes = 1;

// A status of 0 is success. Streams, modules, functions and programs are opaque pointers.
extern "C" {
const char* hipGetErrorString(int status);
int hipGetLastError();
int hipGetDevice(int* device);
int hipSetDevice(int device);
int hipDeviceGetAttribute(int* value, int attribute, int device);
int hipGetDevicePropertiesR0600(HipProperties* properties, int device);
int hipStreamGetDevice(void* stream, int* device);
int hipStreamGetCaptureInfo(void* stream, int* capturing, unsigned long long* id);
int hipThreadExchangeStreamCaptureMode(int* mode);
int hipMalloc(void** address, size_t bytes);
int hipFree(void* address);
int hipModuleLoadData(void** module, const void* image);
int hipModuleUnload(void* module);
int hipModuleGetFunction(void** function, void* module, const char* name);
int hipFuncGetAttribute(int* value, int attribute, void* function);
int hipModuleLaunchKernel(void* function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                          unsigned blockY, unsigned blockZ, unsigned sharedBytes, void* stream, void** arguments,
                          void** extra);

const char* hiprtcGetErrorString(int status);
int hiprtcCreateProgram(void** program, const char* text, const char* name, int headers, const char** texts,
                        const char** names);
int hiprtcDestroyProgram(void** program);
int hiprtcCompileProgram(void* program, int count, const char** options);
int hiprtcGetProgramLogSize(void* program, size_t* bytes);
int hiprtcGetProgramLog(void* program, char* log);
int hiprtcGetCodeSize(void* program, size_t* bytes);
int hiprtcGetCode(void* program, char* code);
}
