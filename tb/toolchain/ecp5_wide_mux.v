// For Yosys' techmap: the slices' own multiplexers join the LUTs of a wide one. They take no LUT and no general wire.
module \$_MUX4_ (input A, B, C, D, S, T, output Y);
    localparam B_IF_D_ELSE_C = 16'hCCF0;
    wire low, high;
    LUT4 #(.INIT(B_IF_D_ELSE_C)) low_half (.A(1'b0), .B(B), .C(A), .D(S), .Z(low));
    LUT4 #(.INIT(B_IF_D_ELSE_C)) high_half (.A(1'b0), .B(D), .C(C), .D(S), .Z(high));
    PFUMX halves (.BLUT(low), .ALUT(high), .C0(T), .Z(Y));
endmodule

module \$_MUX8_ (input A, B, C, D, E, F, G, H, S, T, U, output Y);
    wire low, high;
    \$_MUX4_ low_half (.A(A), .B(B), .C(C), .D(D), .S(S), .T(T), .Y(low));
    \$_MUX4_ high_half (.A(E), .B(F), .C(G), .D(H), .S(S), .T(T), .Y(high));
    L6MUX21 halves (.D0(low), .D1(high), .SD(U), .Z(Y));
endmodule
