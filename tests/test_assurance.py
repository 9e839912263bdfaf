"""The quick proofs and exhaustive runs, and the tools that measure the benches."""

import dataclasses
import random

import pytest

from assurance import coverage, exhaustive, mutate
from assurance.equivalence import is_harmless, is_plainly_harmless
from assurance.faults import Fault, random_faults
from assurance.prove import CLAIMS
from bwgmma.rtl.export.design import Design

TOY = """module toy(clk, rst, i_a, i_b, o_y, o_valid);
  input clk;
  input rst;
  input i_a;
  input i_b;
  output o_y;
  output o_valid;
  wire both;
  wire unread;
  assign both = i_a & i_b;
  assign unread = i_a ^ i_b;
  assign o_y = i_a | both;
  assign o_valid = i_b;
endmodule
"""
TOY_DESIGN = Design("toy", TOY, {"i_a": 1, "i_b": 1}, {"o_y": 1, "o_valid": 1}, [], 0)


@pytest.mark.parametrize("name", [name for name, claim in CLAIMS.items() if claim.quick])
def test_a_claim_holds_and_fails_on_its_planted_fault(name):
    assert CLAIMS[name].holds()
    assert not CLAIMS[name].holds(with_fault=True)


@pytest.mark.parametrize("name", ["exponential", "reciprocal"])
def test_every_input_of_softmaxs_functions(name):
    passed, summary = exhaustive.CHECKS[name]()
    assert passed, summary


def test_faults_go_only_where_something_reads_them():
    drawn = {fault.wire for seed in range(20) for fault in random_faults(TOY_DESIGN, 1, random.Random(seed))}
    assert drawn == {"both", "o_y"}


@pytest.mark.parametrize(("kind", "harmless"), [("stuck at 0", True), ("stuck at 1", False), ("inverted", False)])
def test_only_a_fault_that_changes_nothing_is_excused(kind, harmless):
    assert is_harmless(TOY_DESIGN, Fault("toy", "both", 1, 0, kind)) == harmless


NEST = """module nest(clk, rst, i_a, i_b, o_y, o_valid);
  input clk;
  input rst;
  input i_a;
  input i_b;
  output o_y;
  output o_valid;
  wire both, fed, back;
  assign both = i_a & i_b;
  assign fed = i_a | both;
  nest_inner inner (
    .clk(clk), .rst(rst), .i_a(fed), .i_b(1'b1), .o_y(back), .o_valid()
  );
  assign o_y = back & i_b;
  assign o_valid = 1'b1;
endmodule
""" + TOY.replace("module toy", "module nest_inner")


@pytest.mark.parametrize(
    ("wire", "kind", "harmless"),
    [("both", "stuck at 0", True), ("fed", "stuck at 0", False), ("o_y", "stuck at 0", False)],
)
def test_a_module_that_is_not_looked_into_must_be_given_the_same_and_may_give_anything(wire, kind, harmless):
    nest, fault = dataclasses.replace(TOY_DESIGN, top="nest", text=NEST), Fault("nest", wire, 1, 0, kind)
    assert is_plainly_harmless(nest, fault) == is_harmless(nest, fault, closed=["nest_inner"]) == harmless


def test_one_build_holds_faults_that_are_off_until_chosen():
    mutants = mutate.mutants_of("convert", 4, seed=1)
    assert mutants.passes(-1)
    outcomes = [mutants.outcome(n) for n in range(4)]
    assert outcomes.count(mutate.Outcome.CAUGHT) >= 3 and mutate.Outcome.MISSED not in outcomes


def test_the_converters_bench_covers_it(tmp_path):
    kinds = coverage.measure("convert", tmp_path / "points")
    assert kinds.keys() == {"line", "toggle", "corners"}
    assert all(len(bins) > 100 and sum(bins.values()) >= coverage.TARGET * len(bins) for bins in kinds.values())
