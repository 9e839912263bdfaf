/* The softmax hand-over in E4M3. */
#define ONES 0x38383838
#define P_WORD 0x10101010
#define OPERAND_BYTES 512
#include "handover.h"
