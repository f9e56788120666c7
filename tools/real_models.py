"""Runs unedited Hugging Face models on a plugin's device, and compares them with the CPU.

    python -m tools.real_models            # generation and training, on a freshly scaffolded device
    python -m tools.real_models --opencl   # distilgpt2's forward pass on the OpenCL example, with no fallback

It needs `transformers`, and downloads distilbert/distilgpt2 and microsoft/resnet-50.
"""

import argparse
import collections
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import phikernels as phi
import phikernels.torch as pt
from tools.opinfo import scaffolded

STEPS = 2


def on_both(run: Callable[[Any, str], Any], model: Any, device: str, tolerance: float) -> Any:
    """Raise unless copies of a model give the same results on the device and on the CPU, and return them."""
    results = []
    for name in ("cpu", device):
        torch.manual_seed(0)
        results.append(run(copy.deepcopy(model).to(name), name))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance, check_device=False)
    return results[1]


def generation(model: Any, tokens: torch.Tensor, device: str) -> Any:
    def run(model: Any, name: str) -> Any:
        ways: list[dict[str, Any]] = [{"do_sample": False}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}]
        return [model.eval().generate(tokens.to(name), max_new_tokens=8, pad_token_id=0, **way) for way in ways]

    return on_both(run, model, device, 0)


def training(model: Any, batch: dict[str, torch.Tensor], optimizer: Callable[..., Any], device: str) -> Any:
    """Train with clipping, and between the steps save and load both the model and the optimizer."""

    def run(model: Any, name: str) -> Any:
        losses, state = [], None
        for _ in range(STEPS):
            update = optimizer(model.train().parameters())
            if state:
                update.load_state_dict(state)
            loss = model(**{key: value.to(name) for key, value in batch.items()}).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            update.step()
            losses += [loss.detach(), norm]
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                torch.save(update.state_dict(), Path(folder, "optimizer.pt"))
                model, state = type(model).from_pretrained(folder).to(name), torch.load(Path(folder, "optimizer.pt"))
        assert loss.device.type == name
        return losses, {key: value.cpu() for key, value in model.state_dict().items()}

    return on_both(run, model, device, 1e-3)[0][::2]


def language_training(model: Any, tokens: torch.Tensor, device: str) -> Any:
    return training(model, {"input_ids": tokens, "labels": tokens}, lambda p: torch.optim.AdamW(p, 1e-4), device)


def image_training(model: Any, device: str) -> Any:
    batch = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.tensor([0, 1, 1, 0])}
    return training(model, batch, lambda p: torch.optim.SGD(p, 1e-2, momentum=0.9, weight_decay=1e-4), device)


def forward_without_fallback(model: Any, tokens: torch.Tensor, device: str) -> collections.Counter[str]:
    """Compare the logits and the next tokens, and count the kernels' calls."""

    def run(model: Any, name: str) -> Any:
        with torch.no_grad(), phi.options(fallback="error"):
            logits = model.eval()(tokens.to(name), attention_mask=torch.ones_like(tokens, device=name)).logits
            return logits.cpu(), logits.argmax(-1).cpu()

    with phi.trace() as calls:
        on_both(run, model, device, 1e-4)
    return collections.Counter(call.key.op for call in calls)


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--opencl", action="store_true")
    on_opencl = parser.parse_args().opencl
    if not on_opencl:
        scaffolded("chip")
    pt.use_device("opencl" if on_opencl else "chip")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer("A backend with four methods can", return_tensors="pt").input_ids
    if on_opencl:
        calls = forward_without_fallback(gpt, tokens, "opencl")
        print(f"distilgpt2 gives the CPU's logits and tokens, in {calls.total()} calls of {len(calls)} ops: {calls}")
        return
    with phi.options(fallback="allow"):
        print("distilgpt2 generates as on the CPU:", [tokenizer.decode(t[0]) for t in generation(gpt, tokens, "chip")])
        print("distilgpt2 trains as on the CPU, with the losses", language_training(gpt, tokens, "chip"))
        resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        print("ResNet-50 trains as on the CPU, with the losses", image_training(resnet, "chip"))


if __name__ == "__main__":
    main()
