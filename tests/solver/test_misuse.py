"""Fields that the solver's method does not suit get the right answer or a named cause."""

import numpy as np
import pytest
import torch

from odel2o import InputError, SolveError, odeint, odeint_adjoint, solve

SPIN = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
MIXING = {
    "matrix": (lambda t, y: SPIN @ y, [1.0, 0.0]),
    "one way": (lambda t, y: torch.stack((y[1], -y[1])), [0.0, 1.0]),
    "positions and speeds": (lambda t, y: torch.cat((y[2:], -y[:2])), [1.0, 2.0, 0.5, 0.0]),
    "predators": (lambda t, y: torch.stack((y[0] - y.prod(), y.prod() - y[1])), [3.0, 1.0]),
    "small beside large": (
        lambda t, y: torch.stack((y[0] - y[0] ** 2 / 999, y[0] / 99)),
        [9.0, 0.0],
    ),
    "time on the wrong axis": (lambda t, y: -t * y, [[1.0, 2.0], [3.0, 0.1]]),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize(("t1", "method"), [(0.3, "dopri5"), (20, "dopri5"), (3, "rodas4")])
def test_a_field_that_mixes_rows_is_refused(name, t1, method):
    field, y0 = MIXING[name]
    with pytest.raises(InputError, match=r"mixes the rows.*y0\[None\]"):
        solve(field, torch.tensor(y0), 0, t1, method)


def test_rows_may_mix_where_they_share_their_steps():
    found = solve(MIXING["matrix"][0], torch.tensor([1.0, 0.0]), 0, 2, "rk4", step=0.05).y
    assert found.tolist() == pytest.approx([np.cos(2), -np.sin(2)], abs=1e-5)


def test_a_noisy_field_is_not_taken_for_a_mixing_one():
    torch.manual_seed(0)
    found = solve(lambda t, y: 1 + torch.randn_like(y) / 9, torch.zeros(4), 0, 1, atol=0.01).y
    assert found.tolist() == pytest.approx([1] * 4, abs=0.3)


@pytest.mark.parametrize("adjoint", ["stored", "checkpoint"])
@pytest.mark.parametrize("method", ["euler", "rk4", "explicit_adams"])
def test_adjoints_draw_dropout_as_the_solve_did(adjoint, method):
    def total(rate):
        torch.manual_seed(0)
        y0, drop = torch.ones(3, 4, dtype=torch.float64), torch.nn.Dropout()
        options = {"method": method, "step": 0.1, "adjoint": adjoint}
        return solve(lambda t, y: -rate * drop(y).sin(), y0, 0, 2, **options).y.sum()

    rate, nudge = torch.tensor(0.7, dtype=torch.float64, requires_grad=True), 1e-6
    expected = (total(rate + nudge) - total(rate - nudge)).item() / (2 * nudge)
    loss, generator = total(rate), torch.get_rng_state()
    assert torch.autograd.grad(loss, rate)[0].item() == pytest.approx(expected, rel=1e-6)
    assert torch.get_rng_state().equal(generator)


def test_the_adjoint_keeps_the_precision_of_autocast():
    torch.manual_seed(0)
    net, y0, t = torch.nn.Linear(8, 8), torch.randn(5, 8), torch.linspace(0, 1, 4)
    with torch.autocast("cpu"):
        losses = [
            f(lambda t, y: net(y), y0, t, method="rk4").sum() for f in (odeint, odeint_adjoint)
        ]
    direct, retraced = (torch.autograd.grad(loss, net.weight)[0] for loss in losses)
    assert (direct - retraced).norm() < 0.02 * direct.norm()


@pytest.mark.parametrize("method", ["dopri5", "euler"])
def test_a_field_that_changed_before_the_backward_pass_is_refused(method):
    rate, context = torch.tensor(1.0, requires_grad=True), {"gain": 1.0}
    t = torch.linspace(0, 2, 9)
    y = odeint_adjoint(lambda t, y: -rate * context["gain"] * y, torch.ones(1), t, method=method)
    context["gain"] = 1.1
    with pytest.raises(SolveError, match="changed since the solve"):
        y.sum().backward()


@pytest.mark.parametrize("integrate", [odeint, odeint_adjoint])
@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_grid_of_steps_has_the_gradient_of_the_numbers_returned(integrate, method, direction):
    def states(t):
        y0 = torch.ones(2, dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        return integrate(
            lambda t, y: (y[1] - y[0] * t.cos(), y[0].sin().sum()), y0, t, method=method
        )

    t = direction * torch.tensor([0.1, 0.5, 0.7, 1.5], dtype=torch.float64)
    torch.testing.assert_close(states(t), states(moving := t.clone().requires_grad_()))
    assert torch.autograd.gradcheck(states, moving)


@pytest.mark.parametrize("adjoint", ["stored", "checkpoint"])
def test_a_change_that_shows_only_midway_is_refused(adjoint):
    rate, pulse = torch.tensor(1.0, requires_grad=True), {"height": 1.0}

    def field(t, y):
        return pulse["height"] * torch.exp(-9 * (t - 3) ** 2) - rate * y

    ys = solve(field, torch.ones(1), 0, 20, save_at=[4.0, 20.0], adjoint=adjoint).ys
    pulse["height"] = 2.0
    with pytest.raises(SolveError, match="changed since the solve"):
        ys.sum().backward()


def test_a_tensor_that_was_computed_again_is_refused():
    logarithm = torch.tensor(0.3, requires_grad=True)
    held = {"rate": logarithm.exp()}
    y = solve(lambda t, y: -held["rate"] * y, torch.ones(1), 0, 1, adjoint="stored").y
    held["rate"] = logarithm.exp()
    with pytest.raises(SolveError, match="recompute"):
        y.backward()


def test_a_field_may_keep_what_it_computes():
    stiffness, kept = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), {}

    def field(t, y):
        kept["energy"] = stiffness * y.square().sum()
        return -torch.autograd.grad(kept["energy"], y)[0]

    solve(field, torch.ones(1).double(), 0, 1, adjoint="checkpoint").y.backward()
    assert stiffness.grad.item() == pytest.approx(-2 / np.e, rel=1e-4)


def test_a_blow_up_on_a_moving_grid_names_its_time():
    t = torch.tensor([0.0, 1.5, 2.0, 3.0], requires_grad=True)
    with pytest.raises(SolveError, match=r"from t = 1\.5"):
        odeint(lambda t, y: y / (t - 1.5), torch.ones(1), t, method="euler")


def test_y0_may_be_reused_before_a_checkpointed_backward_pass():
    rate, y0 = torch.tensor(1.0, requires_grad=True), torch.ones(1)
    y = solve(lambda t, y: -rate * y, y0, 0, 1, "euler", step=0.5, adjoint="checkpoint").y
    y0.zero_()
    assert torch.autograd.grad(y, rate)[0].item() == pytest.approx(-0.5)
