// SPDX-License-Identifier: Apache-2.0
// PicoRV32 for bwgmma_system.v, as RV32IM. The tile's irq is interrupt 3, the first that the core does not use itself.
module bwgmma_cpu #(
  parameter [31:0] RESET_ADDRESS = 32'h0000_0000
) (
  input         clk,
  input         rst,
  input         irq,
  output [31:0] fetch_address,
  input  [31:0] fetch_word,
  output        data_valid,
  input         data_ready,
  output [31:0] data_address,
  output [3:0]  data_strobes,
  output [31:0] data_wdata,
  input  [31:0] data_rdata
);
  wire valid, fetches;

  assign fetch_address = data_address;  // The core has one bus for both.
  assign data_valid    = valid && !fetches;

  picorv32 #(
    .PROGADDR_RESET(RESET_ADDRESS),
    .ENABLE_MUL(1),
    .ENABLE_DIV(1),
    .ENABLE_IRQ(1),
    .ENABLE_IRQ_QREGS(0),       // Their instructions have the encodings of the emulator's warp control.
    .MASKED_IRQ(32'b0110),      // An ecall, an illegal instruction or a misaligned access always stops the core.
    .LATCHED_IRQ(~32'b1000)     // The tile's interrupt is a level.
  ) core (
    .clk(clk), .resetn(!rst), .irq({28'b0, irq, 3'b0}), .eoi(), .trap(),
    .mem_valid(valid), .mem_instr(fetches), .mem_ready(fetches ? valid : data_ready), .mem_addr(data_address),
    .mem_wstrb(data_strobes), .mem_wdata(data_wdata), .mem_rdata(fetches ? fetch_word : data_rdata),
    .pcpi_wr(1'b0), .pcpi_rd(32'b0), .pcpi_wait(1'b0), .pcpi_ready(1'b0)
  );
endmodule
