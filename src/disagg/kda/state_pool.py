"""An engine's own KDA state and conv windows, checked once and then addressed by slot."""

from collections.abc import Iterable

import torch

from disagg.errors import ConfigError


class StatePool:
    """Views of the engine's tensors. `states[layer]` is [slot, head, k, v] in whichever order the engine keeps it."""

    def __init__(self, states: Iterable[torch.Tensor], windows: Iterable[torch.Tensor], state_order: str) -> None:
        self.states = _layers("states", states)
        self.windows = _layers("conv_windows", windows)  # each is [slot, channel, column]
        _check_shapes(self.states, self.windows)
        if state_order not in ("kv", "vk"):
            raise _bad_setting("state_order", repr(state_order), '"kv" or "vk"')
        if state_order == "vk":
            self.states = [state.mT for state in self.states]
        self.layers = len(self.states)
        self.slots, self.heads, self.dim, _ = self.states[0].shape
        _, self.channels, self.columns = self.windows[0].shape
        self.device = self.states[0].device

    def read_state(self, slot: int) -> torch.Tensor:
        """A copy, [layer, head, k, v]."""
        return torch.stack([state[slot] for state in self.states])

    def read_window(self, slot: int) -> torch.Tensor:
        """A copy, [layer, column, channel]."""
        return torch.stack([window[slot].T for window in self.windows])

    def write(self, slot: int, state: torch.Tensor, window: torch.Tensor) -> None:
        """Takes the shapes that the two reads give."""
        for layer in range(self.layers):
            self.states[layer][slot] = state[layer]
            self.windows[layer][slot] = window[layer].T

    def copy(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Every source is read before any target is written, so slots may swap."""
        for tensor in self.states + self.windows:
            tensor[targets] = tensor[sources]


def _bad_setting(field: str, found: object, expected: object) -> ConfigError:
    return ConfigError(f"KDA replay: {field} is {found} but must be {expected}.")


def _layers(name: str, given: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A tensor for each layer, all alike."""
    if not isinstance(given, Iterable):
        raise _bad_setting(name, f"a {type(given).__name__}", "a tensor for each layer")
    layers = list(given)
    if not layers:
        raise _bad_setting(name, "empty", "a tensor for each layer")
    for layer, tensor in enumerate(layers):
        if not isinstance(tensor, torch.Tensor):
            raise _bad_setting(f"{name}[{layer}]", f"a {type(tensor).__name__}", "a tensor")
        if _describe(tensor) != _describe(layers[0]):
            raise _bad_setting(f"{name}[{layer}]", _describe(tensor), f"{_describe(layers[0])}, as layer 0 is")
    return layers


def _describe(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def _check_shapes(states: list[torch.Tensor], windows: list[torch.Tensor]) -> None:
    if len(windows) != len(states):
        raise _bad_setting("the number of conv windows", len(windows), f"{len(states)}, one for each layer's state")
    state = states[0]
    if state.dtype != torch.float32:
        raise _bad_setting("the state's dtype", state.dtype, torch.float32)
    if state.ndim != 4 or state.shape[2] != state.shape[3] or not state.numel():
        raise _bad_setting("a layer's state", list(state.shape), "[slot, head, k, v] with k equal to v")
    window = windows[0]
    slots, heads, dim, _ = state.shape
    channels = 3 * heads * dim
    if window.ndim != 3 or window.shape[:2] != (slots, channels):
        expected = f"[{slots}, {channels}, column], with equal q, k and v sections"
        raise _bad_setting("a layer's conv window", list(window.shape), expected)
    if not window.is_floating_point():
        raise _bad_setting("the conv window's dtype", window.dtype, "a floating-point type")
    if window.device != state.device:
        raise _bad_setting("the conv window's device", window.device, f"{state.device}, as the state's is")
