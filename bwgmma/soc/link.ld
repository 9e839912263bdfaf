/* The code is in the ROM. The tile fetches the driver's constants and a job's record, so all else is in the SDRAM. */
SECTIONS {
    . = 0x00000000;
    .text : { KEEP(*(.text.start)) *(.text*) }
    . = 0x40000000;
    .data : { *(.rodata* .srodata* .data* .sdata* .sbss* .bss*) . = ALIGN(16) + 64K; stack_end = .; }
    /DISCARD/ : { *(.eh_frame*) }
}
