"""Build the packaged voice activity detector: python scripts/prepare_vad_model.py silero_vad_16k_sequence.onnx

The input is in the wheel of silero-vad 6.3. Its convolutions span only four steps, for which ONNX Runtime is slow.
As matrix products, the same weights give the same probabilities in about a quarter of the time.
"""

import sys
from pathlib import Path

import emovote  # noqa: F401 - it disables the telemetry of ONNX Runtime, so it comes first

# isort: split
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

OUTPUT_PATH = Path(__file__).parents[1] / "emovote" / "audio" / "data" / "silero_vad.onnx"
STRIDES = (1, 2, 2, 1)
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
silero (float[frames, 576] input, float[1, 1, 128] h, float[1, 1, 128] c)
    => (float[frames, 1, 1] probabilities, float[1, 1, 128] next_h, float[1, 1, 128] next_c)
    <int64[2] flat = {0, -1}, int64[3] sequence = {-1, 1, 128}>
{
    windows = Gather <axis = 1> (input, window_samples)
    real = MatMul(windows, cosines)
    imaginary = MatMul(windows, sines)
    real_squared = Mul(real, real)
    imaginary_squared = Mul(imaginary, imaginary)
    power = Add(real_squared, imaginary_squared)
    magnitudes = Sqrt(power)
    x0 = Reshape(magnitudes, flat)
    y0 = Gemm(x0, weights0, bias0)
    x1 = Relu(y0)
    y1 = Gemm(x1, weights1, bias1)
    x2 = Relu(y1)
    y2 = Gemm(x2, weights2, bias2)
    x3 = Relu(y2)
    y3 = Gemm(x3, weights3, bias3)
    encoded = Relu(y3)
    steps = Reshape(encoded, sequence)
    states, next_h, next_c = LSTM <hidden_size = 128> (steps, lstm_input, lstm_recurrent, lstm_bias, , h, c)
    by_frame = Reshape(states, sequence)
    active = Relu(by_frame)
    weighted = MatMul(active, output_weights)
    scores = Add(weighted, output_bias)
    probabilities = Sigmoid(scores)
}
"""


def convert_convolution(kernel, step_count, stride):
    """Convert a padded convolution of width 3 to a matrix over (step, channel). Also return the output step count."""
    output_channels, input_channels, _ = kernel.shape
    centers = range(0, step_count, stride)
    matrix = np.zeros((step_count + 2, input_channels, len(centers), output_channels), np.float32)
    for index, center in enumerate(centers):
        matrix[center : center + 3, :, index] = kernel.T
    return matrix[1:-1].reshape(step_count * input_channels, -1), len(centers)


def convert_weights(weights):
    padded_indices = np.pad(np.arange(576), (0, 64), "reflect")
    cosines, sines = np.split(weights["stft.forward_basis_buffer"][:, 0].T, 2, axis=1)
    lstm = [values for name, values in weights.items() if "LSTM" in name]
    arrays = {
        "window_samples": np.lib.stride_tricks.sliding_window_view(padded_indices, 256)[::128],
        "cosines": cosines,
        "sines": sines,
        **dict(zip(("lstm_input", "lstm_recurrent", "lstm_bias"), lstm, strict=True)),
        "output_weights": weights["output.weight"][0],
        "output_bias": weights["output.bias"],
    }
    step_count = 4
    for layer, stride in enumerate(STRIDES):
        arrays[f"weights{layer}"], step_count = convert_convolution(
            weights[f"encoder.{layer}.weight"], step_count, stride
        )
        arrays[f"bias{layer}"] = np.tile(weights[f"encoder.{layer}.bias"], step_count)
    return arrays


if __name__ == "__main__":
    original = onnx.load(sys.argv[1])
    arrays = convert_weights({tensor.name: numpy_helper.to_array(tensor) for tensor in original.graph.initializer})
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in arrays.items())
    state = np.zeros((1, 1, 128), np.float32)
    inputs = {"input": np.random.default_rng(0).normal(0, 0.1, (200, 576)).astype(np.float32), "h": state, "c": state}
    expected_outputs, actual_outputs = (
        onnxruntime.InferenceSession(graph.SerializeToString()).run(None, inputs) for graph in (original, model)
    )
    for expected, result in zip(expected_outputs, actual_outputs, strict=True):
        np.testing.assert_allclose(result.ravel(), expected.ravel(), atol=1e-3)
    onnx.save(model, OUTPUT_PATH)
