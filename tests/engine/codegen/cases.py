"""Every operator that a header can hold, on the inputs in graphs.INPUTS."""

UNARY = (
    "Abs Neg Sqrt Exp Log Tanh Erf Sigmoid Softplus Sign Floor Ceil Round Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh "
    "Acosh Atanh Reciprocal Identity Dropout Relu LeakyRelu Elu Selu Celu ThresholdedRelu Shrink HardSigmoid HardSwish "
    "Softsign Mish Gelu Clip IsNaN IsInf"
)
BINARY = "Add Sub Mul Div Pow Max Min Sum Mean Less LessOrEqual Greater GreaterOrEqual Equal"

ELEMENTWISE = [
    *(f"{op}(m)" for op in UNARY.split()),
    *(f"{op}(m, n)" for op in BINARY.split()),
    "Gelu(m, approximate='tanh')", "Clip(m, -0.5, 0.7)", "Elu(m, alpha=0.7)", "IsInf(m, detect_negative=0)",
    "Mod(m, n, fmod=1)", "Pow(m, 2.0)", "Pow(m, 3)", "Sum(m, n, w(20))", "Neg(Neg(Sub(m, -2.0)))",
    "Where(Xor(And(Less(m, n), Not(Less(m, 0.0))), Or(IsNaN(n), Less(n, m))), m, -inf)",
    "Mul(m, Sigmoid(m))", "Cast(m, to=9)", "CastLike(Less(m, n), m)", "Cast(Mul(m, 3.0), to=7)",
    "Cast(Exp(Cast(m, to=11)), to=1)", "Cast(Cast(i, to=2), to=1)",
    "Div(Mul(Sub(i, 1), Add(i, 2**62)), Sub(Abs(i), 9))", "Mod(i, 3)", "Mod(Neg(i), -2, fmod=1)", "Clip(Sign(i), 0, 1)",
    "PRelu(x, w(1, 4, 5, 6))", "PRelu(x, w(6))", "PRelu(x, w(4, 1, 1))", "PRelu(x, w(1))", "PRelu(x, w())",
    "Add(Transpose(x, perm=[0, 3, 1, 2]), w(6, 1, 5))", "Add(m, np.array([np.nan, inf, -inf, 1e-45] * 5))",
]  # fmt: skip

LAYOUT = [
    "Reshape(Transpose(x, perm=[0, 2, 3, 1]), [0, 3, -1])", "Flatten(x, axis=2)", "Transpose(x)",
    "Reshape(Transpose(x, perm=[1, 0, 2, 3]), [-1, 30])", "Squeeze(Unsqueeze(m, [0, -1]), [0])",
    "Reshape(x, Concat(Mul(Shape(x, end=1), 2), [-1, 6], axis=0))", "Cast(Size(x), to=1)", "Shape(x)",
    "Expand(w(1, 3), Shape(i))", "Tile(i, [1, 2])", "ConstantOfShape(Shape(i))", "Range(0, Gather(Shape(x), 0), 1)",
    "Slice(x, [-1, 1], [-99, 5], [3, 2], [-2, 2])", "Slice(m, [0, 3], [2**62, 9], [0, 1])", "Slice(m, [4], [4], [1])",
    "Split(m, [7, 13], axis=1, results=2)[1]", "Split(m, axis=1, num_outputs=3, results=3)[2]",
    "Concat(m, Relu(n), m, axis=-1)", "Concat(Expand(w(1, 2), Concat(Shape(m, end=1), [1], axis=0)), m, axis=1)",
    "Pad(x, [0, 0, 1, -2, 0, 1, -1, 3], 1.5)", "Pad(x, [2, 1], '', [-1], mode='wrap')", "Trilu(x, 1)", "Trilu(x, upper=0)",
    "Pad(x, [0, 0, 4, 1, 0, 0, 2, 3], mode='reflect')", "Pad(x, [0, 1, 0, 2, 0, 0, 7, 0], mode='edge')",
    "Gather(x, [[0, -1], [2, 2]], axis=2)", "Gather(x, -2, axis=1)", "Gather(w(4, 3), i)", "GatherElements(m, i, axis=1)",
    "GatherND(w(4, 5, 6, 2), i)", "ScatterElements(m, i, Cast(i, to=1), axis=1, reduction='add')",
    "Add(m, CumSum(w(20), 0))", "ReduceSum(i, [1])",
]  # fmt: skip

REDUCTIONS = [
    *(f"Reduce{op}(x, [1, 3])" for op in ("Sum", "Mean", "Prod", "L1", "L2", "SumSquare")),
    "ReduceLogSum(Abs(m), [1])", "ReduceSum(x, [-1, 2], keepdims=0)", "ReduceSum(i, noop_with_empty_axes=1)",
    "ReduceMax(i, [1])", "ArgMax(m, axis=1)", "ArgMin(x, axis=2, keepdims=0)", "ArgMax(i, axis=1, select_last_index=1)",
    "ArgMin(Round(m), axis=1, select_last_index=1)", "Softmax(m)", "LogSoftmax(m)",
    "LayerNormalization(x, w(5, 6), w(5, 6), axis=2)", "BatchNormalization(x, w(4), w(4), w(4), abs(w(4)))",
    "InstanceNormalization(x, w(4), w(4))", "GroupNormalization(x, w(4), w(4), num_groups=2)", "LpNormalization(m)",
]  # fmt: skip

PRODUCTS = [
    "Gemm(m, w(20, 75), w(75))", "Gemm(m, w(3, 20), w(1, 3), transB=1, alpha=0.5, beta=2.0)", "MatMul(x, w(6, 19))",
    "Gemm(w(20, 3), m, transA=1, transB=1)", "MatMul(x, Transpose(x, perm=[0, 1, 3, 2]))", "MatMul(m, w(20))",
    "MatMul(w(5), x)", "MatMul(w(4, 2, 5), x)", "PRelu(Conv(x, w(4, 4, 3, 3), w(4)), w(4, 1, 1))",
    "Conv(x, w(6, 2, 2, 3), group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 3])",
    "Conv(x, w(4, 1, 3, 3), w(4), group=4, auto_pad='SAME_LOWER', strides=[2, 2])", "Conv(x, w(17, 4, 1, 1))",
    "Conv(Unsqueeze(m, [1]), w(2, 1, 4), auto_pad='SAME_UPPER')", "Conv(Unsqueeze(x, [1]), w(2, 1, 2, 2, 2))",
    "AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)", "GlobalAveragePool(x)",
    "AveragePool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], count_include_pad=1, ceil_mode=1)",
]  # fmt: skip

FINITE_ONLY = [
    "ReduceMax(m, [1])", "ReduceMin(x, [1, 2])", "ReduceLogSumExp(x, [2])", "Softmax(x, axis=1)", "LRN(x, size=3, alpha=0.5)",
    "MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1)", "GlobalMaxPool(x)",
    "MaxPool(x, kernel_shape=[2, 2], dilations=[2, 1])", "LpPool(x, kernel_shape=[2, 2], p=3)", "GlobalLpPool(x)",
    "ConvTranspose(x, w(4, 3, 3, 2), w(6), group=2, strides=[2, 3], pads=[1, 0, 3, 1], output_padding=[1, 0])",
    "ConvTranspose(x, w(4, 1, 3, 3), strides=[2, 2], auto_pad='SAME_UPPER')", "MeanVarianceNormalization(x, axes=[2, 3])",
]  # fmt: skip
"""Where a NaN goes in ONNX Runtime depends on its place in a vector."""

ACROSS_THE_BATCH = [
    "ReduceMax(x, keepdims=0)", "ReduceSum(m, [0])", "Sub(m, ReduceMean(m, [0]))", "Softmax(m, axis=0)", "ArgMax(m, axis=0)",
    "ArgMin(Reshape(Transpose(x, perm=[1, 0, 2, 3]), [-1]), axis=0)", "MatMul(Transpose(m), n)",
    "Div(Relu(m), Add(ReduceL2(Sub(Relu(m), ReduceMin(m))), 1.0))", "MatMul(m, MatMul(Transpose(n), n))",
]  # fmt: skip

OLDEST = [
    "Softmax(x, axis=2)", "Clip(m, min=-0.5)", "Pad(m, pads=[0, 1, 0, 2], value=3.0)", "ReduceSum(x, axes=[1])",
    "Slice(x, starts=[1], ends=[-1], axes=[2])", "Squeeze(Unsqueeze(m, axes=[1]), axes=[1])",
    "Split(m, axis=1, split=[5, 15], results=2)[1]", "Dropout(m, ratio=0.5)",
]  # fmt: skip

NEWEST = ["RMSNormalization(x, w(6))", "Swish(m, alpha=2.0)", "Attention(x, x, x, is_causal=1)"]
