"""How clients and the server train the global model."""

from fedglad.config.base import Settings, option

DSA = "color_crop_cutout_flip_scale_rotate"


class TrainingSettings(Settings):
    local_epochs: int = option(
        2, "A client's epochs in a round.", group="Training", aliases=("Iteration_g",), ge=0
    )
    lr_net: float = option(0.03, "A client's SGD rate.", group="Training", gt=0)
    prior_shift: float = option(
        1.0,
        "The share of its own class imbalance that a client keeps out of its update.",
        group="Training",
        ge=0,
        le=1,
    )
    local_augmentation: str = option(
        "none", "A client's augmentation, as in --dsa-strategy.", group="Training"
    )
    momentum: float = option(0.9, "Momentum of clients and the server.", group="Training", ge=0, lt=1)
    reg: float = option(1e-5, "Weight decay of clients and the server.", group="Training", ge=0)
    batch_train: int = option(50, "Batch size of all training.", group="Training", ge=1)
    server_epochs: int = option(
        10, "The server's epochs on the pool in a round.", group="Training", aliases=("inner_loop",), ge=0
    )
    lr_server: float = option(0.002, "The server's SGD rate.", group="Training", gt=0)
    final_rate: float = option(
        0.3, "Both rates fall along a cosine to this share of themselves.", group="Training", gt=0, le=1
    )
    dsa_strategy: str = option(
        "auto",
        f"Any part of {DSA}_shift, or none. With auto, evaluation chooses on validation data.",
        group="Training",
    )

    @property
    def augmentation(self) -> str:
        """The families of --dsa-strategy, wherever nothing chooses."""
        return DSA if self.dsa_strategy.strip().lower() == "auto" else self.dsa_strategy
