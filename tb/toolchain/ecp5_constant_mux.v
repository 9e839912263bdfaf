// For Yosys' techmap: a multiplexer with a constant input becomes gates, so that it is left to ABC.
module \$_MUX_ (input A, B, S, output Y);
    parameter _TECHMAP_CONSTMSK_A_ = 0, _TECHMAP_CONSTMSK_B_ = 0;
    wire _TECHMAP_FAIL_ = !_TECHMAP_CONSTMSK_A_ && !_TECHMAP_CONSTMSK_B_;
    wire first, second;
    \$_ANDNOT_ unless_selected (.A(A), .B(S), .Y(first));
    \$_AND_ if_selected (.A(B), .B(S), .Y(second));
    \$_OR_ either (.A(first), .B(second), .Y(Y));
endmodule
