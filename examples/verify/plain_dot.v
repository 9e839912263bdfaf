// An E4M3 dot unit written the plain way: one wide fixed-point sum, rounded once. It shares nothing with bwgmma's.
// It has a planted fault, which FAULTY = 0 takes out: a subnormal B is read as if it were normal.
module plain_dot #(parameter FAULTY = 1) (
    input clock,
    input [255:0] left, right,
    input [31:0] addend,
    output reg [31:0] result
);
  // In units of 2^-9.
  function [17:0] size(input [7:0] code, input always_normal);
    size = code[6:3] == 0 ? {always_normal, code[2:0]} : {1'b1, code[2:0]} << (code[6:3] - 1);
  endfunction

  reg signed [42:0] products;
  reg signed [279:0] sum;  // In units of 2^-149.
  reg [279:0] magnitude, kept, rest;
  reg [35:0] product;
  reg [30:0] rounded;
  reg [7:0] x, y;
  reg nan, all_negative;
  integer k, shift;

  always @(posedge clock) begin
    products = 0;
    nan = addend[30:0] > 31'h7F800000;
    all_negative = addend[31];
    for (k = 0; k < 32; k = k + 1) begin
      x = left[8*k+:8];
      y = right[8*k+:8];
      nan = nan | &x[6:0] | &y[6:0];
      all_negative = all_negative & (x[7] ^ y[7]);
      product = size(x, 0) * size(y, FAULTY && y[2:0] != 0);
      products = x[7] ^ y[7] ? products - product : products + product;
    end
    magnitude = addend[30:23] == 0 ? addend[22:0] : {1'b1, addend[22:0]} << (addend[30:23] - 1);
    sum = products;
    sum = (sum <<< 131) + (addend[31] ? -magnitude : magnitude);
    magnitude = sum < 0 ? -sum : sum;
    shift = 0;
    while (magnitude >> shift >= 1 << 24) shift = shift + 1;
    kept = magnitude >> shift;
    rest = (magnitude - (kept << shift)) << 1;
    rounded = (shift << 23) + kept + (rest + kept[0] > 280'd1 << shift);
    if (nan) result <= 32'h7FFFFFFF;
    else if (&addend[30:23]) result <= addend;
    else result <= {sum == 0 ? all_negative : sum < 0, rounded};
  end
endmodule
