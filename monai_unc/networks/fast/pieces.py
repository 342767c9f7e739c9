"""Fast passes on a CPU: a traced network runs in OpenVINO, cut into pieces at its dropout sites.

Dropout acts between the pieces, in torch. The first piece is all that depends on no site, so the passes on one window
compute it once.
"""

import math
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_unc.networks.fast.tracing import Trace, Unconvertible
from monai_unc.networks.sites import Change

#: A piece that makes a larger tensor than so many values frees its working memory after each run.
_LARGE_TENSOR = 2**26
_importing = threading.Lock()


@cache
def _openvino() -> tuple[Any, Any]:
    """Import OpenVINO, and return it with its ``Core``.

    On import it reports to an analytics service, unless its package ``openvino_telemetry`` cannot be imported.
    """
    with _importing:
        modules: dict[str, Any] = sys.modules
        hidden, modules["openvino_telemetry"] = modules.get("openvino_telemetry"), None
        try:
            import openvino
            import openvino.frontend.pytorch.ts_decoder
            import openvino.passes
        finally:
            del modules["openvino_telemetry"]
            modules.update({"openvino_telemetry": hidden} if hidden else {})
    return openvino, openvino.Core()


def _converted(trace: Trace) -> Any:
    """Convert a trace to an OpenVINO model of fixed shapes. It shares the weights' memory."""
    ov = _openvino()[0]
    frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
    decoder = ov.frontend.pytorch.ts_decoder.TorchScriptPythonDecoder(trace.module, skip_freeze=True)
    loaded = frontend.load(decoder)
    (window,) = loaded.get_inputs()
    loaded.set_partial_shape(window, ov.PartialShape(list(trace.shape)))
    loaded.set_element_type(window, ov.Type.f32)
    try:
        model, manager = frontend.convert(loaded), ov.passes.Manager()
    except ov.frontend.OpConversionFailure as error:
        named = ", ".join(sorted(set(re.findall(r"aten::(\w+)", str(error)))))
        raise Unconvertible(f"OpenVINO cannot do {named or 'one of its operations'}") from None
    manager.register_pass(ov.passes.ConstantFolding())  # so that no piece needs another's to know its shapes
    manager.run_passes(model)
    return model


def _name(port: Any) -> str:
    return f"{port.get_node().get_name()}:{port.get_index()}"


def _order(rank: int) -> list[int]:
    """Return the order in memory of a tensor's axes between two pieces. Feature maps lie as OpenVINO works on them."""
    return [0, *range(2, rank), 1] if rank > 3 else list(range(rank))


def _transposed(port: Any, order: Iterable[int]) -> Any:
    return _openvino()[0].opset13.transpose(port, np.array(order, np.int64)).output(0)


class _Piece:
    """A part of a network, which takes and gives tensors by name. It is compiled for each precision that is used.

    Args:
        streams: how many windows run side by side, each with its share of the threads.
    """

    def __init__(self, inputs: dict[str, Any], outputs: dict[str, Any], streams: int) -> None:
        ov = _openvino()[0]
        ports = [_transposed(port, _order(len(port.get_shape()))) for port in outputs.values()]
        self._inputs, self._streams = list(inputs), streams
        self._outputs = {name: list(port.get_shape()) for name, port in zip(outputs, ports, strict=True)}
        self._model = ov.Model(list(map(ov.opset13.result, ports)), list(inputs.values()))
        self._is_large = any(torch.Size(shape).numel() > _LARGE_TENSOR for shape in self._outputs.values())
        self._compiled: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def run(self, values: dict[str, Tensor], precision: Any) -> dict[str, Tensor]:
        """Run on each window of a batch, and return new tensors. Their first axis is that of the windows."""
        ov, core = _openvino()
        inputs = [values[name] for name in self._inputs]
        inputs = [each.permute(0, *(axis + 1 for axis in _order(each.ndim - 1))).contiguous() for each in inputs]
        count = len(inputs[0])
        outputs = {name: torch.empty(count, *shape) for name, shape in self._outputs.items()}
        with self._lock:
            if precision not in self._compiled:
                settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
                settings |= {"NUM_STREAMS": str(self._streams), "ENABLE_CPU_PINNING": False}
                self._compiled[precision] = core.compile_model(self._model, "CPU", settings)
            requests = [self._compiled[precision].create_infer_request() for _ in range(count)]
            for window, request in enumerate(requests):
                for attach, tensors in (
                    (request.set_input_tensor, inputs),
                    (request.set_output_tensor, outputs.values()),
                ):
                    for index, tensor in enumerate(tensors):
                        attach(index, ov.Tensor(tensor[window].numpy(), shared_memory=True))
                request.start_async()
            for request in requests:
                request.wait()
        if self._is_large:
            self.release()
        return {name: each.permute(0, *np.argsort(_order(each.ndim - 1)) + 1) for name, each in outputs.items()}

    def release(self) -> None:
        with self._lock:
            for compiled in self._compiled.values():
                compiled.release_memory()


def _cut(model: Any, count: int, streams: int) -> tuple[list[_Piece | None], list[str]]:
    """Cut a model after its outputs 1 to ``count``, so that what read one of them reads an input in its place.

    An operation belongs to the piece after the last cut that it depends on.

    Returns:
        The pieces, with None for one that nothing needs; and the names of the model's input and of its outputs.
    """
    ov = _openvino()[0]
    (window,), results = model.get_parameters(), model.get_results()
    ports = [result.input_value(0) for result in results]
    cuts = {_name(port): number for number, port in enumerate(ports[1 : count + 1], 1)}
    inputs: list[dict[str, Any]] = [{} for _ in range(count + 1)]
    outputs: list[dict[str, Any]] = [{} for _ in range(count + 1)]
    level = defaultdict(int, {window.get_name(): -1})
    stand_ins: dict[tuple[int, str], Any] = {}
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Parameter":
            continue
        sources = {place: place.get_source_output() for place in node.inputs()}
        sources = {place: port for place, port in sources.items() if port.get_node().get_type_name() != "Constant"}
        made = {place: level[port.get_node().get_name()] for place, port in sources.items()}
        own = max([0, *(cuts.get(_name(port), made[place]) for place, port in sources.items())])
        level[node.get_name()] = own
        for place, port in sources.items():
            name, is_result = _name(port), node.get_type_name() == "Result"
            if made[place] >= 0 and (is_result or made[place] < own):
                outputs[made[place]][name] = port
            if not is_result and made[place] < own:
                if name not in inputs[own]:
                    order = _order(len(shape := port.get_shape()))
                    inputs[own][name] = ov.opset13.parameter([shape[axis] for axis in order], port.get_element_type())
                    stand_ins[own, name] = _transposed(inputs[own][name], np.argsort(order))
                place.replace_source_output(stand_ins[own, name])
    pieces = [_Piece(taken, given, streams) if given else None for taken, given in zip(inputs, outputs, strict=True)]
    return pieces, [_name(port) for port in (window.output(0), *ports)]


class CutNetwork:
    """A traced network as pieces, for windows of one shape. Several threads may share it.

    Args:
        batch_size: how many windows usually come at once.

    Attributes:
        sample_precision: that of the passes with dropout. At first it is the fastest that this CPU has.
    """

    def __init__(self, trace: Trace, batch_size: int = 1) -> None:
        ov, core = _openvino()
        self.exact_precision, self.sample_precision = ov.Type.f32, core.get_property("CPU", "INFERENCE_PRECISION_HINT")
        streams = math.gcd(batch_size, torch.get_num_threads())
        self._pieces, (self._window, self._logits, *names) = _cut(_converted(trace), len(trace.sites), streams)
        self.shape = trace.shape
        self._sites = list(zip(trace.sites, names, strict=False))
        self._taps = list(zip(trace.taps, names[len(trace.sites) :], strict=True))

    def run(self, windows: Tensor, changes: Sequence[Change | None], listen: Change | None = None) -> Iterator[Tensor]:
        """Yield the logits of each pass on a batch of windows.

        Args:
            changes: for each pass, what it does at the sites. None is the model's own pass, which runs in float32.
            listen: sees the first pass's features at the taps.
        """
        precisions = [self.sample_precision if change else self.exact_precision for change in changes]
        first, *later = self._pieces
        assert first is not None
        shared = {self._window: windows[:, None]}
        shared |= first.run(shared, precisions[0])
        for change, precision in zip(changes, precisions, strict=True):
            values = dict(shared)
            for (site, name), piece in zip(self._sites, later, strict=True):
                if change:
                    values[name] = change(site, values[name].flatten(0, 1)).view_as(values[name])
                values |= piece.run(values, precision) if piece else {}
            if listen:
                for tap, name in self._taps:
                    listen(tap, values[name].flatten(0, 1))
            logits, listen = values[self._logits].flatten(0, 1), None
            del values
            yield logits

    def release(self) -> None:
        """Free the working memory. The next pass takes it again."""
        for piece in filter(None, self._pieces):
            piece.release()
