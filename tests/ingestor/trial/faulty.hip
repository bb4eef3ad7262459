// y = x over rows of a matrix, by way of the workspace, with the fault that `fault` names.
#include "ukd.h"

enum Fault {
    NONE, WRONG_VALUE, HALF_WRITTEN, PAST_THE_END, BEFORE_THE_START, INTO_A_GAP, CHANGES_INPUT, PAST_THE_INPUT,
    READS_A_GAP, PAST_THE_WORKSPACE, STALE_WORKSPACE, CLEARS_FIRST, ASSUMES_ALIGNMENT,
    WILD_WRITE, HANGS, PRINTS,
};

extern "C" __global__ void copy_rows(float* x, float* y, float* scratch, int rows, int columns, int pitch, int fault) {
    const int span = (rows - 1) * pitch + columns;
    for (int i = 0; i < (fault == HALF_WRITTEN ? rows / 2 : rows) * columns; ++i) {
        const int at = i / columns * pitch + i % columns;
        if (fault == CLEARS_FIRST) y[at] = 0;
        if (fault != STALE_WORKSPACE) scratch[i] = x[fault == READS_A_GAP ? i : at];
        y[at] = scratch[i];
    }
    if (fault == WRONG_VALUE) y[2 * pitch + 1] *= 1.0001f;
    if (fault == PAST_THE_END) y[span] = x[span];
    if (fault == BEFORE_THE_START) y[-3] = 0;
    if (fault == INTO_A_GAP) y[columns] = 0;
    if (fault == CHANGES_INPUT) x[pitch + 2] = 7;
    if (fault == PAST_THE_INPUT) x[span + 1] = 0;
    if (fault == PAST_THE_WORKSPACE) scratch[rows * columns] = 0;
    if (fault == ASSUMES_ALIGNMENT) *(ukd::Pack<float, 4>*)y = *(ukd::Pack<float, 4>*)x;
    if (fault == WILD_WRITE) *(volatile float*)(ukd::i64(fault) * 8) = 0;
    while (fault == HANGS) *(volatile float*)scratch = 0;
    if (fault == PRINTS) printf("a word from the kernel\n");
}
