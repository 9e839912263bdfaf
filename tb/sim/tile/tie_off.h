// Only a tile with clock gates has a scan enable. ports.h lists the design's ports as PORT(name, bytes).
#pragma once
#include <cstring>

#include "Vtop.h"

inline void tie_off(Vtop& top) {
#define PORT(name, bytes) \
    if (!std::strcmp(#name, "scan_enable")) std::memset(&top.name, 0, bytes);
#include "ports.h"
#undef PORT
}
