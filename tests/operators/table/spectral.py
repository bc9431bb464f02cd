"""Fourier transforms, framing and complex numbers."""

import torch
import torch.nn.functional as F
from torch import fft

from ..case import Case, fixed, uniform

HANN = torch.hann_window(32)
FLOAT = ("fp",)


def stft(x, hop=8, window=HANN, **options):
    return torch.stft(x, 32, hop, len(window), window, return_complex=True, **options)


def real(function):
    return lambda *inputs: torch.view_as_real(function(*inputs).resolve_conj())


def on_complex(function):
    """Of inputs whose last axis holds the two parts."""

    def wrapped(*inputs):
        result = function(*map(torch.view_as_complex, inputs))
        return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result

    return wrapped


def moved(z):
    first, second = F.pad(z, (1, 2)).mT.flip(0).chunk(2)
    return torch.cat([second, first.real + 1j]).roll(1, 0)[1:].sum(1) - 2


CASES = [
    Case("stft", real(stft), (2, 96)),
    Case("stft_causal", lambda x: stft(x, 20, center=False).abs(), (1, 112)),
    Case("stft_options", real(lambda x: stft(x, 5, HANN[4:-3], normalized=True, onesided=False)), (50,), only=FLOAT),
    Case("stft_as_real", lambda x: torch.stft(x, 16, window=HANN[::2], return_complex=False), (40,), only=FLOAT),
    Case("stft_of_complex", on_complex(lambda z: stft(z, pad_mode="constant")), (64, 2), only=FLOAT),
    Case("istft", on_complex(lambda z: torch.istft(z, 32, 8, window=HANN)), (1, 17, 9, 2)),
    Case(
        "istft_options",
        on_complex(lambda z: torch.istft(z, 32, 10, 30, HANN[1:-1], normalized=True, onesided=False, length=70)),
        (32, 7, 2),
        only=FLOAT,
    ),
    Case("istft_causal", on_complex(lambda z: torch.istft(z, 16, 6, center=False)), (2, 9, 5, 2), only=FLOAT),
    Case("rfft", real(fft.rfft), (3, 32)),
    Case("rfft_options", real(lambda x: fft.rfft(x, 15, 0, "ortho")), (11, 3), only=FLOAT),
    Case("irfft", on_complex(fft.irfft), (3, 17, 2)),
    Case("fft", on_complex(lambda z: fft.fftshift(fft.fft(z))), (2, 12, 2)),
    Case("ifft_hfft", on_complex(lambda z: fft.hfft(fft.ifft(z), 9) + fft.fft(z.real, 9).imag), (12, 2), only=FLOAT),
    Case("fft2_filter", lambda x: fft.irfft2(fft.rfft2(x) * fft.rfft2(fixed(8, 6))), (2, 8, 6), slack=3),
    Case("frames", lambda x: x.unfold(1, 20, 8), (2, 90, 3)),
    Case("overlap_add", lambda x: F.fold(x, (1, 58), (1, 16), stride=(1, 6)), (1, 16, 8)),
    Case("unfold_backward", lambda x: torch.ops.aten.unfold_backward(x, [21, 2], 0, 8, 4), (4, 2, 8), only=FLOAT),
    Case("im2col", lambda x: F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)), (2, 3, 6, 7)),
    Case("col2im", lambda x: F.fold(x, (6, 7), (2, 3), (2, 1), (1, 2), (1, 2)), (2, 18, 30), only=FLOAT),
    Case("reflect_far", lambda x: F.pad(x, (40, 9), "reflect"), (1, 1, 64)),
    Case("complex_product", on_complex(lambda a, b: a * b.conj() * (0.5 - 2j)), (4, 9, 2), (4, 9, 2), slack=3),
    Case("complex_quotient", on_complex(lambda a, b: a / b + 1 / b), (9, 2), uniform(0.5, 2, 9, 2), slack=3),
    Case("complex_matmul", on_complex(lambda a, b: a @ b), (3, 4, 2), (4, 5, 2), only=FLOAT),
    Case("complex_movement", on_complex(moved), (4, 5, 2)),
    Case("complex_functions", on_complex(lambda z: z.exp() + z.log() + z.sqrt() + z**2 + z.sgn()), (9, 2), only=FLOAT),
    Case("complex_abs", on_complex(torch.abs), (4, 16, 2)),
    Case("angle", on_complex(torch.angle), (4, 16, 2)),
    Case("atan2_on_the_axes", lambda y, x: torch.atan2(y.round().abs(), x.round() + 0), (40,), (40,), only=FLOAT),
    Case("hypot", torch.hypot, (4, 16), (16,), only=FLOAT),
    Case("polar", real(torch.polar), uniform(0, 2, 4, 16), uniform(-3, 3, 4, 16)),
]
