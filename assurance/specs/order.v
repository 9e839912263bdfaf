// Any engine: it takes commands when it likes, and ends them in order, each in its first cycle or any later one.
// `queued` and `open` count what it has been given and has not started, and has not ended.
module any_engine (
    input clk, rst, given, valid, ready, wants_to_end,
    output done, output reg [3:0] queued = 0, output reg [3:0] open = 0
);
  wire starts = !rst && valid && ready;
  assign done = !rst && wants_to_end && (starts || open != queued);
  always @(posedge clk) {queued, open} <= {queued + given - starts, open + given - done};
endmodule

// Follows one instruction, from the cycle that picks it until those before it in its engine, and it too, have `left`.
module follows (input clk, pick, input [3:0] ahead_now, input left, output reg picked = 0, output is_next, is_inside);
  reg [3:0] place = 0;
  always @(posedge clk)
    if (pick && !picked) {picked, place} <= {1'b1, ahead_now + 4'd1 - left};
    else if (place != 0) place <= place - left;
  assign is_next = place == 1, is_inside = place != 0;
endmodule

// The condition does not last for more than PATIENCE cycles.
module passes #(parameter PATIENCE = 4) (input clk, condition, output bad);
  reg [7:0] waited = 0;
  always @(posedge clk) waited <= condition ? waited + 1 : 0;
  assign bad = waited > PATIENCE;
endmodule

// A memory's port holds one request, which is `served` as the port turns ready. What the request on offer has to do
// with the watched fragment is its `mark`.
module holds_one #(parameter WIDTH = 2) (
    input clk, rst, valid, ready, input [WIDTH-1:0] mark,
    output served, waits, output reg [WIDTH-1:0] held = 0
);
  reg holds = 0;
  always @(posedge clk) if (!rst && ready) {holds, held} <= {valid, mark};
  assign served = holds && ready, waits = !rst && !ready;
endmodule

// While there is work, something moves within PATIENCE cycles. Those spent waiting for others are not counted.
module keeps_moving #(parameter PATIENCE = 4) (input clk, has_work, moves, is_excused, output bad);
  reg [5:0] waited = 0;
  always @(posedge clk) waited <= !has_work || moves ? 0 : waited + !is_excused;
  assign bad = waited > PATIENCE;
endmodule

// Any memory on AXI's read channels: it gives the beats that it was asked for when it likes, and no others.
module any_read_bus (
    input clk, rst, arvalid, arready, input [7:0] arlen, input rready, wants_to_offer,
    output rvalid, moves, is_awaited
);
  reg [8:0] owed = 0;
  reg offered = 0;
  wire asks = !rst && arvalid && arready, takes = rvalid && rready;
  always @(posedge clk) {owed, offered} <= {owed + (asks ? arlen + 9'd1 : 9'd0) - takes, rvalid && !rready};
  assign rvalid = offered || (owed != 0 && wants_to_offer);
  assign moves = asks || takes, is_awaited = (arvalid && !arready) || (owed != 0 && !rvalid);
endmodule
