import pytest
import torch
import torchdiffeq

import odel2o


class Spiral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.tensor([[-0.1, 2.0], [-2.0, -0.1]]).double())

    def forward(self, t, y):
        assert t.dim() == 0
        return y.tanh() @ self.matrix + t.sin()


Y0 = torch.tensor([[2.0, 0.0], [0.5, 1.0], [0.1, -1.0]], dtype=torch.float64)


def outcome(integrate, times, **options):
    func, y0 = Spiral(), Y0.clone().requires_grad_()
    ys = integrate(func, y0, times, **options)
    return ys, *torch.autograd.grad(ys.square().sum(), (y0, func.matrix))


@pytest.mark.parametrize("ours", [odel2o.odeint, odel2o.odeint_adjoint])
@pytest.mark.parametrize("end", [1.0, -1.0])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"method": "dopri8", "rtol": 1e-10, "atol": 1e-12}, 1e-4),
        ({"method": "bosh3", "rtol": 1e-6, "options": {"first_step": 0.01}}, 2e-3),
        ({"method": "euler"}, 1e-12),
        ({"method": "midpoint", "options": {"step_size": 0.07}}, 1e-12),
        ({"method": "rk4", "options": {"step_size": 0.07}}, 1e-12),
        ({"method": "implicit_adams", "options": {"step_size": 0.025}}, 1e-3),
    ],
)
def test_values_and_gradients_match_torchdiffeq(ours, end, options, tolerance):
    times = torch.linspace(0, end, 5, dtype=torch.float64)
    found, expected = (outcome(f, times, **options) for f in (ours, torchdiffeq.odeint))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_tuple_states_and_time_gradients():
    def run(library):
        times = torch.tensor([0.2, 0.5, 1.0], dtype=torch.float64, requires_grad=True)
        y0 = Y0, torch.tensor(1.0, dtype=torch.float64)
        ys = library.odeint(
            lambda t, y: (-t * y[0], y[0].sum()), y0, times, rtol=(1e-9, 1e-8), atol=(1e-11, 1e-10)
        )
        return ys, torch.autograd.grad(ys[0].sum() + ys[1].sum(), times)

    torch.testing.assert_close(run(odel2o), run(torchdiffeq), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("interface", [odel2o.odeint, odel2o.odeint_adjoint])
def test_a_falling_ball(interface):
    gravity = torch.tensor(9.8, dtype=torch.float64, requires_grad=True)
    time, (height, speed) = odel2o.odeint_event(
        lambda t, y: (y[1], -gravity[None]),
        (torch.tensor([10.0]).double(), torch.zeros(1).double()),
        torch.tensor(0.0, dtype=torch.float64),
        event_fn=lambda t, y: y[0],
        odeint_interface=interface,
    )
    exact = (20 / gravity).sqrt()
    assert height.shape == speed.shape == (2, 1)
    torch.testing.assert_close(time, exact)
    torch.testing.assert_close(*(torch.autograd.grad(t, gravity) for t in (time, exact)))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"options": {"jump_t": torch.ones(1)}}, "jump_t"),
        ({"method": "rk4", "options": {"perturb": True}}, "perturb"),
        ({"method": "scipy_solver"}, "scipy_solver"),
        ({"adjoint_method": "euler"}, "adjoint_method"),
        ({"adjoint_options": {"step_size": 0.1}}, "step_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, name):
    with pytest.raises(odel2o.InputError, match=name):
        odel2o.odeint_adjoint(Spiral(), Y0, torch.tensor([0.0, 1.0]), **options)


@pytest.mark.parametrize("step", [0.5, torch.tensor(0.5), torch.tensor([0.5])])
def test_a_step_size_may_be_a_tensor(step):
    t, options = torch.tensor([0.0, 2.0], requires_grad=True), {"step_size": step}
    ys = odel2o.odeint(lambda t, y: -y, torch.ones(1), t, method="euler", options=options)
    assert ys[-1].item() == 0.5**4
