"""How clients and the server train the global model."""

from fedglad.config.base import Section, option
from fedglad.config.conditions import DISTILS, TRAINS

DSA = "color_crop_cutout_flip_scale_rotate"


class TrainingSettings(Section):
    heading = "Training"

    local_epochs: int = option(
        2,
        "Passes that a client makes over its data in a round.",
        aliases=("Iteration_g",),
        ge=0,
        needs=(TRAINS,),
    )
    lr_net: float = option(0.03, "The clients' learning rate, for SGD.", gt=0, needs=(TRAINS,))
    prior_shift: float = option(
        1.0,
        "How far a client corrects its loss for its own class imbalance (logit adjustment), from 0 to 1.",
        ge=0,
        le=1,
    )
    local_augmentation: str = option(
        "none", "Augmentation of the clients' training, written like --dsa-strategy.", needs=(TRAINS,)
    )
    momentum: float = option(0.9, "SGD's momentum, at clients and the server.", ge=0, lt=1)
    reg: float = option(1e-5, "Weight decay, at clients and the server.", ge=0)
    batch_train: int = option(50, "Batch size of all training.", ge=1)
    server_epochs: int = option(
        10,
        "Passes that the server makes over the synthetic images in a round.",
        aliases=("inner_loop",),
        ge=0,
        needs=(DISTILS,),
    )
    lr_server: float = option(0.002, "The server's learning rate, for SGD.", gt=0, needs=(DISTILS,))
    final_rate: float = option(
        0.3, "Both learning rates fall along a cosine to this share of their first values.", gt=0, le=1
    )
    dsa_strategy: str = option(
        "auto",
        f"Augmentation of synthetic images: any part of {DSA}_shift, or none. With auto, evaluation "
        "chooses on validation data.",
        needs=(DISTILS,),
    )

    @property
    def augmentation(self) -> str:
        """The families of --dsa-strategy, wherever nothing chooses."""
        return DSA if self.dsa_strategy.strip().lower() == "auto" else self.dsa_strategy
