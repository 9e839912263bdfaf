/* The softmax hand-over in FP16, for `bwgmma run --format fp16`. */
#define ONES 0x3C003C00
#define P_WORD 0x28002800
#define OPERAND_BYTES 1024
#include "handover.h"
