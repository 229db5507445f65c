"""How many synthetic images there are, what parameterises them, and what they are fitted to."""

from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from fedglad.config.base import Section, option, plugin_options
from fedglad.config.conditions import (
    CLIENT_SETS,
    GENERATOR,
    LEARNS_GENERATOR,
    ONE_SET,
    SEARCHED_START,
    read_by,
)
from fedglad.config.names import DEFAULT_OBJECTIVE, FEATURES, OBJECTIVES, SPACES

SIZES = ("ipc", "budget", "storage")
GENERATOR_CHOICES = ("generator", "special_gan", "rand_gan_con", "rand_gan_un")

_OBJECTIVES, _FEATURES = ", ".join(OBJECTIVES.entries), ", ".join(FEATURES.entries)
_MTT = (read_by("objective", "mtt"),)


class SynthesisSettings(Section):
    heading = "Synthetic set"
    rivals = (SIZES,)

    ipc: int | None = option(
        10,
        "Synthetic images for each class of the set. If each client fits its own, of each client's, and "
        "then --budget is the default.",
        ge=1,
        le=100_000,
    )
    budget: int | None = option(None, "In place of --ipc: the number of images in all.", ge=1)
    storage: float | None = option(
        None, "In place of --ipc: as many images as this many MB of parameters hold.", gt=0, le=1e6
    )
    distil_every: int = option(
        0, "Fit the images every N rounds, counting back from the last; 0 for the last alone.", ge=0
    )
    tiles: Literal[1, 4, 16] = option(1, "Pack this many smaller pictures into each stored image.")
    learn_labels: bool = option(False, "Fit soft labels along with the images.", needs=(ONE_SET,))
    server_ipc: int | None = option(
        None,
        "Distil this many images a class from the clients' average step, not a set from each step.",
        ge=1,
        needs=(read_by("method", "feddg"),),
    )
    keep_latents: bool = option(
        False,
        "Each client goes on improving one set, and does not start again in each round.",
        needs=(CLIENT_SETS,),
    )


class PriorSettings(Section):
    heading = "Space and generator"
    rivals = (GENERATOR_CHOICES,)

    space: str = option(
        "wp", "What is optimised: wp for a generator's latents, or p for pixels.", names=SPACES
    )
    generator: str | None = option(
        None,
        "The network that turns latents into images: the untrained lean or compact, random:LAYOUT, a "
        "released StyleGAN-XL by name, or a file.  [default: lean for ridge; else the dataset's own, or "
        "compact]",
        metavar="NAME|PATH",
        needs=(GENERATOR,),
    )
    special_gan: Literal["ffhq", "pokemon"] | None = option(
        None, "Use the released StyleGAN-XL of faces or of Pokémon, whatever the data.", needs=(GENERATOR,)
    )
    rand_gan_con: bool = option(
        False, "Use an untrained class-conditional StyleGAN-XL, as GLaD does.", needs=(GENERATOR,)
    )
    rand_gan_un: bool = option(
        False, "Use an untrained unconditional StyleGAN-XL, as GLaD does.", needs=(GENERATOR,)
    )
    layer: int | None = option(
        None,
        "The generator's layer whose feature map f is optimised beside the style vectors w; -1 for w "
        "alone.  [default: follows the generator]",
        needs=(GENERATOR,),
    )
    sg_batch: PositiveInt | Literal["auto"] = option(
        "auto", "Images that are rendered at once. Lower it to save memory."
    )
    avg_w: bool = option(
        False,
        "Start the style vectors from their class's mean, not from one random draw.",
        needs=(GENERATOR,),
    )
    rand_f: bool = option(
        False, "Start the feature map from noise, not from the generator's own.", needs=(GENERATOR,)
    )
    pix_init: Literal["clusters", "noise", "real"] = option(
        "clusters",
        "Start each image from the mean of a cluster of five or more real ones, from noise, or from a "
        "real one.",
    )
    start_steps: int = option(
        16,
        "Steps that fit the latents to those starting images.",
        ge=1,
        needs=(SEARCHED_START,),
    )
    clamp: bool = option(True, "Keep pixel values between black and white.")
    learn_g: bool = option(
        False,
        "Train the generator along with the latents. If each client does, the server averages theirs.",
        needs=(GENERATOR,),
    )
    learn_g_after: bool = option(
        False,
        "Like --learn-g, but clients send latents, and the server renders them with the averaged generator.",
        needs=(GENERATOR, CLIENT_SETS),
    )

    @field_validator("pix_init", mode="before")
    @classmethod
    def _stored_name(cls, start: Any) -> Any:
        """Stored settings and silos' requests have the name of release 0.1.0."""
        return "clusters" if start == "groups" else start

    @property
    def learns_generator(self) -> bool:
        return self.learn_g or self.learn_g_after


class FittingSettings(Section):
    heading = "Fitting"

    objective: str = option(
        DEFAULT_OBJECTIVE,
        f"The loss that fits the images: {_OBJECTIVES}. With ridge the server fits one set; with the "
        "others, each client fits its own.",
        names=OBJECTIVES,
    )
    iterations: int = option(
        288, "Optimisation steps on the images, in each round that fits them.", aliases=("Iteration",), ge=0
    )
    targets: int = option(
        3,
        "How often a client measures its data for those steps, which reuse the results; 0 for every step.",
        ge=0,
        needs=(CLIENT_SETS,),
    )
    features: str = option(
        "trained",
        f"The networks in whose features real and synthetic images are compared: {_FEATURES}.",
        aliases=("networks",),
        names=FEATURES,
    )
    blend: tuple[float, float] = option(
        (0.0, 0.5),
        "Those networks mix the global model's weights with random ones. The range of the global model's "
        "share.",
        metavar="LOW HIGH",
        needs=(read_by("features", "trained", "blend"),),
    )
    augment_matching: bool = option(
        False, "Augment real and synthetic images alike before comparing them.", needs=(CLIENT_SETS,)
    )
    batch_real: int = option(
        256, "Real examples in each measurement: in all for ridge, else of each class or cluster.", ge=5
    )
    dis_metric: Literal["ours", "mse", "cos"] = option(
        "ours",
        "The distance between gradients. ours is the layer-wise cosine of the DC paper.",
        needs=(read_by("objective", "dc"),),
    )
    syn_steps: int = option(
        20, "Training steps on the synthetic set that must retrace a client's training.", ge=1, needs=_MTT
    )
    batch_syn: int | None = option(
        None, "The batch size of those steps.  [default: the whole set]", ge=1, needs=_MTT
    )
    lr_teacher: float = option(
        0.01, "The first learning rate of those steps, which is then learned.", gt=0, needs=_MTT
    )
    lr_lr: float = option(1e-5, "How fast that learning rate is learned.", ge=0, needs=_MTT)
    latent_optimizer: Literal["sgd", "adam", "novograd"] = option(
        "novograd", "The optimiser of the images. novograd is Adam with one second moment for each image."
    )
    lr_img: float | None = option(
        None,
        "The learning rate of pixels, of the feature map, or of w alone.  [default: follows the space]",
        gt=0,
    )
    lr_w: float = option(
        0.003, "The learning rate of the style vectors w, beside a feature map.", ge=0, needs=(GENERATOR,)
    )
    lr_g: float = option(3e-4, "The generator's learning rate.", gt=0, needs=(LEARNS_GENERATOR,))
    objective_options: dict[str, Any] = plugin_options(OBJECTIVES)

    @field_validator("blend")
    @classmethod
    def _shares(cls, blend: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= blend[0] <= blend[1] <= 1:
            raise ValueError("--blend takes two shares from 0 to 1, the smaller first.")
        return blend
