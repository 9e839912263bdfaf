// What the bench reads inside VexRiscv. It drives nothing there.
`define CORE system.cpu.core
reg [31:0] last_pc, last_access_pc;
always @(posedge clk) begin
  if (`CORE.lastStageIsFiring) last_pc <= `CORE.lastStagePc;
  // A store leaves the pipeline before the bus has answered it.
  if (`CORE.dBus_cmd_valid && `CORE.dBus_cmd_ready) last_access_pc <= `CORE.execute_PC;
end
assign steps        = `CORE.lastStageIsFiring || trapped;
assign pc           = trapped ? `CORE.writeBack_PC : last_pc;
assign access_pc    = last_access_pc;
assign trapped      = `CORE.CsrPlugin_hadException;
assign trap_cause   = `CORE.CsrPlugin_exceptionPortCtrl_exceptionContext_code;
assign trap_address = `CORE.CsrPlugin_exceptionPortCtrl_exceptionContext_badAddr;
assign a0           = `CORE.RegFilePlugin_regFile[10];
assign a7           = `CORE.RegFilePlugin_regFile[17];
