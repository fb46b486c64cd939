"""Compiles one MLP from NetBuilder and from torch.compile, and checks both against eager."""

import torch
from torch import nn

import triweld as tw


def built_like(model: nn.Sequential) -> tw.Program:
    b = tw.NetBuilder("mlp")
    x = b.create_input(tw.Float(32), ("batch", 64), "x")
    hidden = b.gelu(x @ b.parameter(model[0].weight).T + b.parameter(model[0].bias))
    logits = hidden @ b.parameter(model[2].weight).T + b.parameter(model[2].bias)
    return b.build(b.softmax(logits))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10), nn.Softmax(-1)).to(
        device
    )
    x = torch.randn(32, 64, device=device)
    program = built_like(model)
    print(program)

    with torch.no_grad():
        want = model(x)
        compiled = {
            "NetBuilder": tw.compile(program),
            "torch.compile": torch.compile(model, backend="triweld", options={"fallback": "error"}),
        }
        for name, run in compiled.items():
            got = run(x)
            torch.testing.assert_close(got, want)
            print(f"{name} on {device} agrees with eager, to {(got - want).abs().max():.1e}")

    report = tw.explain(program, x)
    print(f"\n{report}\n\nThe first kernel:\n\n{report.kernels[0].source}")
    print(report.kernels[0].compile())


if __name__ == "__main__":
    main()
