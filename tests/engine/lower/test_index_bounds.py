import pytest
import torch

from engine.errors import GraphferryError
from tests.support.models import from_source
from tests.support.parity import Local, converts, op_types

TABLE, X = torch.tensor([[2, 0, 1, 1, 0, 2, 1, 0]]), torch.randn(6, 3)


def positions(x, start=0, more=0, step=1):
    return torch.arange(start, x.size(0) + more, step)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[positions(x)[:, None]],
        lambda x: x.index_select(0, positions(x)[1:]),
        lambda x: x.gather(1, TABLE[:, : x.size(0)].t().expand(-1, 2)),
    ],
)
def test_an_index_that_cannot_leave_its_axis_is_not_checked(function):
    assert not {"Less", "Not"} & set(op_types(converts(function, X, X[:2], X[:0]).model))


def test_a_range_whose_length_is_a_quotient_of_sizes_leaves_them_dynamic():
    converts(lambda x, y: torch.arange(x.size(0) * 6 // y.size(0)), (X, X[:2]), (X[:3], X[:5]))


def test_negative_positions_still_count_from_the_end():
    converts(lambda x: x[torch.arange(-x.size(0), 0)], X, X[:2])
    converts(lambda x: x[:, (TABLE - 3)[0, : x.size(0)]], X, X[:2])
    converts(lambda x: x[positions(x, -2)], X, X[:2])


@pytest.mark.parametrize(
    "function, rows",
    [
        (lambda x: x.t()[positions(x)], 4),
        (lambda x: x[:, 0].repeat(2).index_select(0, positions(x, more=2)), 1),
        (lambda x: x[:, 0].index_select(0, torch.arange(x.size(0) - 1, 1, -1) * 2 - 2), 6),
        (lambda x: x.index_select(0, torch.arange(x.size(0) - 3, x.size(0))), 2),
        (lambda x: x.index_select(0, TABLE[0, : x.size(0)]), 2),
        (lambda x: x.index_select(0, (TABLE * 0)[0, : x.size(0) + 1]), 0),
        (lambda x: x.index_select(0, torch.tensor([0, 1, 2, -1, 0])[: x.size(0)]), 4),
    ],
)
def test_an_out_of_range_index_is_refused_where_pytorch_refuses_it(function, rows):
    local = converts(function, X[:3], *([] if rows == 2 else [X[:2]]), *([X[:4]] if rows == 2 else []))
    with pytest.raises((IndexError, RuntimeError)):
        function(X[:rows])
    with pytest.raises(GraphferryError, match="index is out of range"):
        local(X[:rows])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: positions(x, more=-3),
        lambda x: positions(x, 3, step=4),
        lambda x: torch.arange(x.size(0), 3, -1),
        lambda x: torch.arange(3.0, x.size(0) * 1.0, 4.0),
        lambda x: torch.linspace(0, 1, x.size(0) - 3),
        lambda x: torch.eye(x.size(0) - 3),
        lambda x: x.narrow(0, 0, x.size(0) - 3),
        lambda x: torch.nn.functional.pad(x, (0, 0, 0, -3)),
    ],
)
def test_a_count_may_be_zero_but_not_negative(function):
    local = converts(function, X, X[:4], X[:3])
    with pytest.raises(RuntimeError):
        function(X[:2])
    with pytest.raises(GraphferryError, match="negative"):
        local(X[:2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.arange(1, x.size(0)),
        lambda x: torch.arange(x.size(0), 1, -1),
        lambda x: torch.arange(0.5, x.size(0)),
        lambda x: x.narrow(0, 0, x.size(0) - 1),
    ],
)
def test_a_count_that_is_negative_only_for_an_empty_axis_is_refused_too(function):
    local = converts(function, X, X[:2], X[:1])
    with pytest.raises(RuntimeError):
        function(X[:0])
    with pytest.raises(GraphferryError, match=r"negative|>= 1"):
        local(X[:0])


def test_a_step_that_comes_from_data_may_have_either_sign():
    file = from_source("return torch.arange(float(x[0]), float(x[1]), float(x[2]))")
    up, down = torch.tensor([0, 2, 0.5]), torch.tensor([3, 1, -0.25])
    local = Local(file, [up]).matches(up).matches(down)
    with pytest.raises(GraphferryError, match="ends before it starts"):
        local(torch.tensor([0, 2, -0.5]))
