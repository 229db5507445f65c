"""A generator whose f is smaller than its image.

f has half the image's side, a channel for each colour, and two for the fine detail of brightness. An
alias-free layer would filter that detail out, so f is spread among zeros instead, and a 3×3 layer fills them.
"""

from stylegan_xl.catalogue import Layout
from stylegan_xl.description import (
    ActivationSpec,
    Architecture,
    Band,
    FourierSpec,
    LayerSpec,
    MappingSpec,
    dense,
    nonlinearity,
    require,
)

DETAIL = 0.6
"""The strength of the detail channels in an untrained generator, beside that of the colours."""


def architecture(layout: Layout, mapping: MappingSpec) -> Architecture:
    side, colours, width = layout.resolution, layout.img_channels, layout.channels
    require(width >= 2 * colours, f"This layout needs at least {2 * colours} channels.")

    def layer(number: int, inputs: int, outputs: int, *, up: int = 1, kernel: int = 1) -> LayerSpec:
        crop, activation = (-(kernel // 2),) * 4, nonlinearity(linear=kernel == 1)
        return LayerSpec(
            name=f"L{number}_{side}_{outputs}",
            in_channels=inputs,
            out_channels=outputs,
            in_size=side // up,
            out_size=side,
            kernel=kernel,
            is_torgb=number == 2,
            band=Band(cutoff=side / 2, half_width=side / 8, sampling_rate=side),
            affine=dense(layout.w_dim, inputs),
            activation=ActivationSpec(
                up=up, down=1, up_filter=None, down_filter=None, padding=crop, clamp=None, **activation
            ),
        )

    depth = colours + 2
    return Architecture(
        mapping=mapping,
        fourier=FourierSpec(
            channels=depth,
            size=side // 2,
            sampling_rate=side // 2,
            bandwidth=2,
            affine=dense(layout.w_dim, 4),
        ),
        layers=(layer(0, depth, depth, up=2), layer(1, depth, width, kernel=3), layer(2, width, colours)),
        output_scale=1,
    )
