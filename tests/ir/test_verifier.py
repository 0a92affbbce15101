import pytest

from ferrule.errors import Span
from ferrule.ir import build
from ferrule.ir.intrinsics import arithmetic, threads
from ferrule.ir.nodes import Assign, Call, Effect, Function, If, Jump, Let, Var
from ferrule.ir.types import FLOAT32, INT32
from ferrule.ir.verifier import InvalidIRError, verify

HERE = Span("kernel.py", 1)
X, ONE, HALF = Var("x", INT32), build.integer(1), build.const(0.5, FLOAT32)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ((If(build.TRUE, (Let(X, ONE, HERE),), (), HERE), Assign(X, ONE, HERE)), "not in scope"),
        ((Let(X, HALF, HERE),), "starts as float32"),
        ((Let(X, Call(arithmetic.ADD, (ONE, HALF), INT32), HERE),), "differ in type"),
        ((If(ONE, (), (), HERE),), "a condition is int32"),
        ((Jump("break", HERE),), "nothing to break from"),
        ((Effect(threads.BLOCK_BARRIER, (), (), HERE),), "in host code"),
    ],
)
def test_invalid_functions_are_noticed(body, text):
    with pytest.raises(InvalidIRError, match=text):
        verify(Function("f", (), body, HERE))
