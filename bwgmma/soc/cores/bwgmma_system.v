// SPDX-License-Identifier: Apache-2.0
// A RISC-V core and the tile on one clock. This is what `bwgmma run --cpu` simulates.
//
// Compile it with bwgmma_tile.v, with cpu_vexriscv.v or cpu_picorv32.v, and with that core's own Verilog.
// Data addresses from 0xFF000000 reach the tile. All others, and every fetch, go to a RAM that answers in the same
// cycle. The tile reads and writes the same addresses over m_axi, so that must lead to the same RAM.
module bwgmma_system #(
  parameter [31:0] RESET_ADDRESS = 32'h0000_0000
) (
  input          clk,
  input          rst,  // Synchronous, active high.

  // The RAM's port for instructions.
  output [31:0]  fetch_address,
  input  [31:0]  fetch_word,

  // Its port for data. An access without strobes is a read.
  output         ram_valid,
  output [31:0]  ram_address,
  output [3:0]   ram_strobes,
  output [31:0]  ram_wdata,
  input  [31:0]  ram_rdata,

  // High for a cycle when the tile refuses an access. Neither core can take an error from its bus.
  output         refused,

  // The tile's way to memory.
  output         m_axi_awvalid,
  input          m_axi_awready,
  output         m_axi_awid,
  output [31:0]  m_axi_awaddr,
  output [7:0]   m_axi_awlen,
  output [2:0]   m_axi_awsize,
  output [1:0]   m_axi_awburst,
  output         m_axi_awlock,
  output [3:0]   m_axi_awcache,
  output [2:0]   m_axi_awprot,
  output         m_axi_wvalid,
  input          m_axi_wready,
  output [127:0] m_axi_wdata,
  output [15:0]  m_axi_wstrb,
  output         m_axi_wlast,
  input          m_axi_bvalid,
  output         m_axi_bready,
  input          m_axi_bid,
  input  [1:0]   m_axi_bresp,
  output         m_axi_arvalid,
  input          m_axi_arready,
  output         m_axi_arid,
  output [31:0]  m_axi_araddr,
  output [7:0]   m_axi_arlen,
  output [2:0]   m_axi_arsize,
  output [1:0]   m_axi_arburst,
  output         m_axi_arlock,
  output [3:0]   m_axi_arcache,
  output [2:0]   m_axi_arprot,
  input          m_axi_rvalid,
  output         m_axi_rready,
  input          m_axi_rid,
  input  [127:0] m_axi_rdata,
  input  [1:0]   m_axi_rresp,
  input          m_axi_rlast
);
  // The CPU holds an access until it sees data_ready.
  wire        data_valid, data_ready, irq;
  wire [31:0] data_address, data_wdata, data_rdata;
  wire [3:0]  data_strobes;

  bwgmma_cpu #(.RESET_ADDRESS(RESET_ADDRESS)) cpu (
    .clk(clk), .rst(rst), .irq(irq),
    .fetch_address(fetch_address), .fetch_word(fetch_word),
    .data_valid(data_valid), .data_ready(data_ready), .data_address(data_address),
    .data_strobes(data_strobes), .data_wdata(data_wdata), .data_rdata(data_rdata)
  );

  wire to_tile = data_address[31:24] == 8'hFF;
  assign ram_valid   = data_valid && !to_tile;
  assign ram_address = data_address;
  assign ram_strobes = data_strobes;
  assign ram_wdata   = data_wdata;

  // The bridge to AXI4-Lite offers the address and the data once each, and then waits for the response.
  wire        awready, wready, bvalid, arready, rvalid;
  wire [1:0]  bresp, rresp;
  wire [31:0] rdata;
  reg         address_taken, data_taken;

  wire writes  = data_valid && to_tile && data_strobes != 4'b0000;
  wire reads   = data_valid && to_tile && data_strobes == 4'b0000;
  wire awvalid = writes && !address_taken;
  wire wvalid  = writes && !data_taken;
  wire arvalid = reads && !address_taken;

  always @(posedge clk)
    if (rst || bvalid || rvalid) begin
      address_taken <= 1'b0;
      data_taken    <= 1'b0;
    end else begin
      if (awvalid && awready || arvalid && arready) address_taken <= 1'b1;
      if (wvalid && wready) data_taken <= 1'b1;
    end

  assign data_ready = ram_valid || bvalid || rvalid;
  assign data_rdata = to_tile ? rdata : ram_rdata;
  assign refused    = bvalid && bresp != 2'b00 || rvalid && rresp != 2'b00;

  bwgmma_tile tile (
    .clk(clk), .rst(rst), .irq(irq), .busy(), .activity(),

    // These cores have no port for custom instructions.
    .i_valid(1'b0), .i_ready(), .i_word(32'b0), .i_rs1(32'b0), .i_rs2(128'b0), .i_rd(32'b0), .i_mask(4'b0),
    .o_valid(), .o_ready(1'b1), .o_data(),

    .s_axil_awvalid(awvalid), .s_axil_awready(awready), .s_axil_awaddr(data_address), .s_axil_awprot(3'b0),
    .s_axil_wvalid(wvalid), .s_axil_wready(wready), .s_axil_wdata(data_wdata), .s_axil_wstrb(data_strobes),
    .s_axil_bvalid(bvalid), .s_axil_bready(1'b1), .s_axil_bresp(bresp),
    .s_axil_arvalid(arvalid), .s_axil_arready(arready), .s_axil_araddr(data_address), .s_axil_arprot(3'b0),
    .s_axil_rvalid(rvalid), .s_axil_rready(1'b1), .s_axil_rdata(rdata), .s_axil_rresp(rresp),

    .m_axi_awvalid(m_axi_awvalid), .m_axi_awready(m_axi_awready), .m_axi_awid(m_axi_awid),
    .m_axi_awaddr(m_axi_awaddr), .m_axi_awlen(m_axi_awlen), .m_axi_awsize(m_axi_awsize),
    .m_axi_awburst(m_axi_awburst), .m_axi_awlock(m_axi_awlock), .m_axi_awcache(m_axi_awcache),
    .m_axi_awprot(m_axi_awprot),
    .m_axi_wvalid(m_axi_wvalid), .m_axi_wready(m_axi_wready), .m_axi_wdata(m_axi_wdata),
    .m_axi_wstrb(m_axi_wstrb), .m_axi_wlast(m_axi_wlast),
    .m_axi_bvalid(m_axi_bvalid), .m_axi_bready(m_axi_bready), .m_axi_bid(m_axi_bid), .m_axi_bresp(m_axi_bresp),
    .m_axi_arvalid(m_axi_arvalid), .m_axi_arready(m_axi_arready), .m_axi_arid(m_axi_arid),
    .m_axi_araddr(m_axi_araddr), .m_axi_arlen(m_axi_arlen), .m_axi_arsize(m_axi_arsize),
    .m_axi_arburst(m_axi_arburst), .m_axi_arlock(m_axi_arlock), .m_axi_arcache(m_axi_arcache),
    .m_axi_arprot(m_axi_arprot),
    .m_axi_rvalid(m_axi_rvalid), .m_axi_rready(m_axi_rready), .m_axi_rid(m_axi_rid),
    .m_axi_rdata(m_axi_rdata), .m_axi_rresp(m_axi_rresp), .m_axi_rlast(m_axi_rlast)
  );
endmodule
