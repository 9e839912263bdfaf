// SPDX-License-Identifier: Apache-2.0
// VexRiscv for bwgmma_system.v. It wraps VexRiscv_Lite.v: RV32IM without a data cache, which the tile could not see
// into. The tile's irq is external interrupt 0, whose enable is bit 0 of CSR 0xBC0.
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
  wire        fetch_cycle, fetch_strobe, data_cycle, data_strobe, writes;
  wire [29:0] fetch_index, data_index;
  wire [3:0]  selects;

  assign fetch_address = {fetch_index, 2'b00};
  assign data_valid    = data_cycle && data_strobe;
  assign data_address  = {data_index, 2'b00};
  assign data_strobes  = writes ? selects : 4'b0000;

  VexRiscv core (
    .clk(clk), .reset(rst), .externalResetVector(RESET_ADDRESS),
    .externalInterruptArray({31'b0, irq}), .timerInterrupt(1'b0), .softwareInterrupt(1'b0),

    .iBusWishbone_CYC(fetch_cycle), .iBusWishbone_STB(fetch_strobe), .iBusWishbone_ACK(fetch_cycle && fetch_strobe),
    .iBusWishbone_ADR(fetch_index), .iBusWishbone_DAT_MISO(fetch_word), .iBusWishbone_ERR(1'b0),
    .iBusWishbone_WE(), .iBusWishbone_DAT_MOSI(), .iBusWishbone_SEL(), .iBusWishbone_CTI(), .iBusWishbone_BTE(),

    .dBusWishbone_CYC(data_cycle), .dBusWishbone_STB(data_strobe), .dBusWishbone_ACK(data_ready),
    .dBusWishbone_ADR(data_index), .dBusWishbone_DAT_MISO(data_rdata), .dBusWishbone_ERR(1'b0),
    .dBusWishbone_WE(writes), .dBusWishbone_DAT_MOSI(data_wdata), .dBusWishbone_SEL(selects),
    .dBusWishbone_CTI(), .dBusWishbone_BTE()
  );
endmodule
