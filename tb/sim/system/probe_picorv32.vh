// What the bench reads inside PicoRV32. It drives nothing there.
`define CORE system.cpu.core
reg [31:0] last_pc;
// The core notices a misaligned jump only at its target.
wire is_astray = `CORE.reg_pc[1:0] != 2'b00;
always @(posedge clk) if (steps && `CORE.next_pc[1:0] == 2'b00) last_pc <= `CORE.next_pc;
assign steps        = `CORE.launch_next_insn && !`CORE.instr_waitirq;
assign pc           = is_astray ? last_pc : `CORE.reg_pc;
assign access_pc    = `CORE.reg_pc;
assign trapped      = `CORE.trap;
// It keeps no cause, so this works out RISC-V's: a misaligned jump, a misaligned access, or an illegal instruction.
reg accessed;
always @(posedge clk) if (steps) accessed <= 1'b0; else if (`CORE.mem_do_rdata || `CORE.mem_do_wdata) accessed <= 1'b1;
assign trap_cause   = is_astray ? 4'd0 : accessed ? 4'd4 : 4'd2;
assign trap_address = is_astray ? `CORE.reg_pc : `CORE.reg_op1;
assign a0           = `CORE.cpuregs[10];
assign a7           = `CORE.cpuregs[17];
