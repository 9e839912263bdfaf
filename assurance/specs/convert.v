// Rounding, stated as a relation between whole numbers. `below` is the prover's to choose: the claim only counts
// when it is the code at or just below |x|, in a format whose exponent has no upper limit.
module converts #(parameter M = 3, BIAS = 7, BITS = 7, LARGEST = 'h7E, OVERFLOW = 'h7F, NAN = 'hFF, SIGNED = 1,
                  NEGATIVE_ZERO = 1) (
    input [31:0] x, random,
    input [1:0] rounding, saturate,
    input [8+M:0] below,
    output counts,
    output [15:0] code
);
  localparam NEAREST = 0, TOWARD_ZERO = 1, STOCHASTIC = 2, NONE = 0, ALL = 2, D = 23 - M;

  // All sizes are in units of 2^-149.
  wire [279:0] size = x[30:23] == 0 ? x[22:0] : {1'b1, x[22:0]} << (x[30:23] - 1);
  wire [8:0] field = below >> M;
  wire [9:0] step = (field == 0 ? 1 : field) - BIAS - M + 149;
  wire [M:0] whole = {field != 0, below[M-1:0]};
  assign counts = size >> step == whole;

  wire [279:0] rest = size & ~({280{1'b1}} << step), half = 280'd1 << (step - 1);
  wire [D-1:0] fraction = {rest, {D{1'b0}}} >> step;
  wire [D:0] noisy = fraction + random[31-:D];
  wire up = rounding == NEAREST ? rest > half || (rest == half && below[0]) : rounding == STOCHASTIC && noisy[D];
  wire [9+M:0] rounded = below + up;
  wire [15:0] magnitude = &x[30:23] ? (saturate == ALL ? LARGEST : OVERFLOW)
      : rounded <= LARGEST ? rounded : saturate != NONE || rounding == TOWARD_ZERO ? LARGEST : OVERFLOW;
  assign code = x[30:0] > 31'h7F800000 ? NAN : !x[31] ? magnitude : !SIGNED ? 0
      : magnitude == 0 && !NEGATIVE_ZERO ? 0 : magnitude | 1 << BITS;
endmodule

// comgr's sequence, as arithmetic on the bits of the noisy number.
module hotswaps (input [31:0] x, random, output [7:0] code);
  wire [31:0] t = (x[31] ? 0 : x) + (random >> 12);
  wire [31:0] high = (t >> 20) - 'h380, normal = (t + 'h1000 >> 20) - 'h380;
  wire [31:0] subnormal = ({1'b1, t[22:0]} >> (125 - t[30:23])) + 1 >> 8;
  assign code = x[30:0] > 31'h7F800000 ? 'hFF : t > 'h7F800000 ? 'hFC
      : t >= 'h47800000 ? (high > 'hFE ? 'hFE : high) : t >= 'h38800000 ? normal : subnormal;
endmodule
