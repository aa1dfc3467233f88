"""The job's `[model]` and `[training]` tables, from the shape of a sample and how many samples there are."""

from math import ceil, log1p, log2, prod

from fedge_core.errors import counted
from fedge_learning.advice.pool import Pool
from fedge_learning.advice.samples import Layout
from fedge_learning.advice.sheet import Sheet
from fedge_learning.advice.target import Target

BATCH, LARGEST_BATCH = 32, 128
FEWEST_STEPS, MOST_STEPS = 8, 256  # in a round, for a typical device; a table's cheap steps number twice as many
MOST_EPOCHS = 4
SMALL_TABLE = 5000  # rows in the fleet; a larger network would learn so few by heart
FRAME_SECONDS, FRAME, MOST_BANDS = 0.032, 512, 64
COHORT, LARGEST_COHORT = 10, 100
BACKBONE = (
    "A pretrained model usually does far better on photographs, and takes one round. Each board is sent 20 MB once. "
    "To use one, put this in place of name and args, set data.shape to [3, 224, 224], and see docs/backbones.md:"
)


def write(sheet: Sheet, pool: Pool, target: Target, layout: Layout) -> None:
    samples, devices = target.rows(pool) * layout.samples_per_row, len(pool.devices)
    flat = len(layout.shape) == 1
    small = flat and samples < SMALL_TABLE
    model = "mlp" if flat else "cnn1d" if len(layout.shape) == 2 else "cnn2d"
    sheet.set("model", "name", model, 'or your own, as "file.py:Class"; see docs/models.md')
    if flat:
        width = 32 if small else 64 if prod(layout.shape) <= 64 else 200
        sheet.set("model", "args", {"hidden": [width] * (1 if small else 2)}, "sized to the amount of data")
    elif layout.kind == "images":
        sheet.set("model", "args", {"level": True}, "evens out each image's brightness and contrast")
        sheet.offer("model", "backbone", "facebook/dinov2-small", BACKBONE)
    elif layout.is_sound:
        model += f" on {_spectrogram(sheet, layout)} log-mel bands"

    batch, own = BATCH, max(samples / devices, 1)
    while own / batch > MOST_STEPS and batch < LARGEST_BATCH and flat:
        batch *= 2
    epochs = min(max(round(FEWEST_STEPS * (1 + flat) / ceil(own / batch)), 1), MOST_EPOCHS)
    cohort = min(max(devices // 20, COHORT), LARGEST_COHORT) if devices > 2 * COHORT else None
    # Rounds that see part of the data make less headway. So do short ones on a raw signal, which is slow to learn.
    raw = model == "cnn1d" and not layout.is_sound
    rounds = 60 if cohort or (raw and epochs * own / batch < 2 * FEWEST_STEPS) else 30
    sheet.set("training", "rounds", rounds, "more if the validation score is still rising at the end")
    if cohort:
        sheet.set("training", "devices_per_round", cohort, "they take turns")
    if epochs > 1:
        sheet.set("training", "epochs", epochs, "a device has few samples, so it goes over them several times a round")
    if batch != BATCH:
        sheet.set("training", "batch_size", batch, "a device has many samples")
    if small:
        sheet.set("training", "weight_decay", 0.01, "against learning so few rows by heart")
    who = f"{cohort} of {devices} devices" if cohort else counted(devices, "device")
    sheet.found["training"] = f"{model}; {rounds} rounds of {who}; about {float(f'{samples:.2g}'):,.0f} samples"


def _spectrogram(sheet: Sheet, layout: Layout) -> int:
    assert layout.rate
    rate = layout.rate
    frame = min(max(2 ** round(log2(rate * FRAME_SECONDS)), FRAME), 2 ** int(log2(layout.shape[1] / 4)), 8192)
    # The lowest band is two steps of the mel scale wide, and has to hold one of the frame's frequencies.
    bands = min(ceil(2 * log1p(rate / 2 / 700) / log1p(rate / frame / 700)) - 2, frame // 8, MOST_BANDS)
    sheet.set("model", "mel_bands", bands, "the model sees a log-mel spectrogram; 0 for the signal itself")
    sheet.set("model", "mel_frame", frame, "rows in each of its frames")
    return bands
