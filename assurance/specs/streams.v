// High for the first cycle only.
module power_on (input clk, output reg rst = 1);
  always @(posedge clk) rst <= 0;
endmodule

// An offer stands, unchanged, until it is taken.
module offer_stands #(parameter WIDTH = 1) (input clk, rst, valid, ready, input [WIDTH-1:0] payload, output bad);
  reg waiting = 0;
  reg [WIDTH-1:0] held = 0;
  always @(posedge clk) {waiting, held} <= {!rst && valid && !ready, payload};
  assign bad = waiting && (!valid || payload != held);
endmodule

// The prover picks any one transfer. It comes out unchanged, after exactly those before it; nothing comes out that
// did not go in; and while anything is inside, an offer comes within PATIENCE cycles, ready or not.
module keeps_order #(parameter PATIENCE = 4) (
    input clk, rst, pick, i_valid, i_ready, i_bit, o_valid, o_ready, o_bit,
    output bad
);
  reg [5:0] held = 0, ahead = 0, waited = 0;
  reg picked = 0, value = 0;
  wire in = !rst && i_valid && i_ready, out = !rst && o_valid && o_ready, changed;
  always @(posedge clk) begin
    held <= held + in - out;
    waited <= held == 0 || o_valid ? 0 : waited + 1;
    if (!picked) {picked, value, ahead} <= {in && pick, i_bit, held - out};
    else if (out) {picked, ahead} <= {ahead != 0, ahead - 6'd1};
  end
  offer_stands stands (clk, rst, o_valid, o_ready, o_bit, changed);
  assign bad = !rst && (changed || waited > PATIENCE || (o_valid && (held == 0 || (picked && ahead == 0 && o_bit != value))));
endmodule

// Beats of 16 bytes, incrementing, within one 4 KiB page.
module burst_is_legal (input rst, valid, input [31:0] address, input [7:0] length, input [2:0] size, input [1:0] burst,
                       output bad);
  assign bad = !rst && valid && (address[3:0] != 0 || size != 4 || burst != 1 || address[11:4] + {1'b0, length} > 255);
endmodule

// A response comes only after its request, and only once.
module answers_once (input clk, rst, asked, valid, ready, output bad);
  reg [1:0] open = 0;
  always @(posedge clk) if (!rst) open <= open + asked - (valid && ready);
  assign bad = !rst && (open == 3 || (valid && open == 0));
endmodule
