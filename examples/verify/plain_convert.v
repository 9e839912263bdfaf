// FP32 to E4M3 with stochastic rounding, written the plain way. It shares nothing with bwgmma's converter.
module plain_convert #(parameter NOISE_BITS = 8) (
    input aclk,
    input aresetn,
    input [31:0] in_value,
    input [NOISE_BITS-1:0] in_noise,
    input in_valid,
    output in_ready,
    output reg [7:0] out_code,
    output reg out_valid,
    input out_ready
);
  localparam SMALLEST_NORMAL = 121;  // The FP32 exponent field of 2^-6.

  wire sign = in_value[31];
  wire [7:0] field = in_value[30:23];
  wire is_normal = field >= SMALLEST_NORMAL;
  wire [23:0] aligned = {field != 0, in_value[22:0]} >> (is_normal ? 0 : SMALLEST_NORMAL - field);
  wire [19:0] noise = {in_noise, 20'b0} >> NOISE_BITS;  // Its top bit lies just below the result's last place.
  wire [24:0] sum = aligned + noise;
  wire [11:0] magnitude = (is_normal ? (field - SMALLEST_NORMAL) << 3 : 0) + sum[24:20];
  wire [7:0] special = in_value[22:0] != 0 ? 8'hFF : {sign, 7'h7F};
  wire [7:0] code = field == 255 ? special : {sign, magnitude > 7'h7E ? 7'h7E : magnitude[6:0]};

  assign in_ready = out_ready || !out_valid;

  always @(posedge aclk) begin
    if (in_ready) out_code <= code;
    if (!aresetn) out_valid <= 0;
    else if (in_ready) out_valid <= in_valid;
  end
endmodule
