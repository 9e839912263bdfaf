// One product as a row: its size in units of 2^-18, inverted if its sign differs from C's.
module product_is_placed (input [7:0] a, b, input c_sign, negative, input [35:0] row, output ok);
  wire [7:0] significands = {a[6:3] != 0, a[2:0]} * {b[6:3] != 0, b[2:0]};
  wire [4:0] exponent = (a[6:3] == 0 ? 0 : a[6:3] - 1) + (b[6:3] == 0 ? 0 : b[6:3] - 1);
  wire [35:0] product = significands << exponent;
  assign ok = negative == (a[7] ^ b[7] ^ c_sign) && (&a[6:0] || &b[6:0] || row == (negative ? ~product : product));
endmodule

// C and a sum of products, in units of 2^-18 and signed relative to C, added exactly and rounded to nearest even.
module adds_and_rounds (input [31:0] c, input signed [42:0] products, input nan, signs_agree, output reg [31:0] d);
  wire [278:0] c_size = c[30:23] == 0 ? c[22:0] : {1'b1, c[22:0]} << (c[30:23] - 1);  // In units of 2^-149.
  wire signed [279:0] sum = $signed({1'b0, c_size}) + $signed({products, 131'd0});
  wire [279:0] size = sum < 0 ? -sum : sum;
  integer n;
  always @* begin
    d[30:0] = size[23:0];
    for (n = 1; n < 255; n = n + 1)
      if (size[n+23]) d[30:0] = (n << 23) + size[n+:24] + (size[n-1] && (size[n] || |(size & ~({280{1'b1}} << (n - 1)))));
    d[31] = sum == 0 ? c[31] && signs_agree : c[31] ^ (sum < 0);
    if (&c[30:23]) d = c;
    if (nan) d = 32'h7FFFFFFF;
  end
endmodule

// x + y + z = carry + sum, modulo 2^WIDTH, because it holds in each column.
module keeps_the_sum #(parameter WIDTH = 1) (input [127:0] x, y, z, carry, sum, output reg ok);
  integer n;
  always @* begin
    ok = !carry[0] && sum[WIDTH-1] == x[WIDTH-1] + y[WIDTH-1] + z[WIDTH-1];
    for (n = 0; n < WIDTH - 1; n = n + 1) ok = ok && {carry[n+1], sum[n]} == {1'b0, x[n]} + y[n] + z[n];
  end
endmodule
