import numpy as np

import npubench
from npubench.reports.gate.judge import gate

from support.onnx_files import noise, write_onnx

RECURRENT = """g (float[1,4] x, float[1,4] h) => (float[1,4] y, float[1,4] h_out) {
    kept = Mul(h, memory)
    h_out = Add(x, kept)
    y = Tanh(h_out)
}"""


def test_a_run_signs_its_own_samples_with_the_state_fed_back(tmp_path):
    np.save(tmp_path / "x.npy", noise(12, 4))

    def run(memory, **keywords):
        model = tmp_path / "net.onnx"
        write_onnx(model, RECURRENT, memory=np.float32([memory]))
        usual = {"backend": "onnxruntime", "state": {"h": "h_out"}, "time_budget": 0.001, "threads": 1}
        return npubench.run(model, input=tmp_path / "x.npy", **usual | keywords)

    before = run(0.9, backend="onnxruntime,ascend", max_samples={"onnxruntime": 8})
    short, whole = (row.signatures for row in before.runs)
    assert [it.output for it in short + whole] == ["y", "y"]
    assert short != whole
    del before.runs[1]
    assert gate(run(0.901, max_samples=8), before).answer == "pass"
    # The first frame is the same, since the state starts at zero.
    assert [it.what for it in gate(run(-0.9, max_samples=8), before).problems] == ["float model's change"]
