"""erf in float64 as an ONNX function, since ONNX Runtime's Erf is float32 only.

erf(x) = 2/pi * integral from 0 to infinity of exp(-t^2) sin(2 x t) / t dt. For |x| < 6 the
trapezoid rule with step 1/4 gives that to rounding, and beyond it erf is the sign of x:

    erf(x) = 2/pi * (x / 4 + sum over n >= 1 of exp(-n^2 / 16) / n * sin(n x / 2))

The importer knows this function by its whole body, so a change would orphan existing files.
"""

from autodispatch._interop.onnx_package import onnx

ERF = onnx.parser.parse_function("""
    <domain: "autodispatch", opset_import: ["": 13]>
    Erf (x) => (y) {
        first = Constant<value = double {1}>()
        stop = Constant<value = double {26}>()
        half = Constant<value = double {0.5}>()
        quarter = Constant<value = double {0.25}>()
        reach = Constant<value = double {6}>()
        two_over_pi = Constant<value = double {0.6366197723675814}>()
        last_axis = Constant<value = int64[1] {-1}>()

        n = Range(first, stop, first)
        t = Mul(n, quarter)
        square = Mul(t, t)
        exponent = Neg(square)
        bell = Exp(exponent)
        weights = Div(bell, n)
        frequencies = Mul(n, half)

        column = Unsqueeze(x, last_axis)
        angles = Mul(column, frequencies)
        waves = Sin(angles)
        series = MatMul(waves, weights)
        end_point = Mul(x, quarter)
        integral = Add(end_point, series)
        near = Mul(integral, two_over_pi)

        size = Abs(x)
        is_near = Less(size, reach)
        far = Sign(x)
        y = Where(is_near, near, far)
    }
""")
