"""The table of methods. Each is one file that holds both its halves."""

from typing import Any

from fedge_learning.method import Method
from fedge_learning.methods.bin import BIN
from fedge_learning.methods.blackout import BLACKOUT
from fedge_learning.methods.ccst import CCST
from fedge_learning.methods.consistency import CONSISTENCY
from fedge_learning.methods.distill import DISTILL
from fedge_learning.methods.equal import EQUAL
from fedge_learning.methods.fedadam import FEDADAM
from fedge_learning.methods.fedadg import FEDADG
from fedge_learning.methods.fedavg import FEDAVG
from fedge_learning.methods.fedavgm import FEDAVGM
from fedge_learning.methods.feddg import FEDDG
from fedge_learning.methods.feddyn import FEDDYN
from fedge_learning.methods.fedfa import FEDFA
from fedge_learning.methods.fediir import FEDIIR
from fedge_learning.methods.fedprox import FEDPROX
from fedge_learning.methods.fedsam import FEDSAM
from fedge_learning.methods.fedsr import FEDSR
from fedge_learning.methods.fedyogi import FEDYOGI
from fedge_learning.methods.fpl import FPL
from fedge_learning.methods.ga import GA
from fedge_learning.methods.local_layers import FEDBN, FEDPER
from fedge_learning.methods.mixstyle import MIXSTYLE
from fedge_learning.methods.mixture import MIXTURE
from fedge_learning.methods.moon import MOON
from fedge_learning.methods.pretrain import PRETRAIN
from fedge_learning.methods.randomize import RANDOMIZE
from fedge_learning.methods.replay import REPLAY
from fedge_learning.methods.ridge import RIDGE
from fedge_learning.methods.scaffold import SCAFFOLD
from fedge_learning.methods.smoothing import SMOOTHING
from fedge_learning.methods.swa import SWA
from fedge_learning.methods.wsm import WSM

_TABLE: list[Method[Any]] = [
    FEDAVG,
    RIDGE,
    MIXTURE,
    # Optimization under drift
    FEDAVGM,
    FEDADAM,
    FEDYOGI,
    SCAFFOLD,
    FEDDYN,
    FEDPROX,
    MOON,
    FEDSAM,
    WSM,
    # Data manipulation
    RANDOMIZE,
    SMOOTHING,
    BLACKOUT,
    MIXSTYLE,
    FEDFA,
    CCST,
    FEDDG,
    # Alignment and representation
    FEDSR,
    FEDIIR,
    FEDADG,
    FPL,
    BIN,
    # Few labels
    PRETRAIN,
    CONSISTENCY,
    # Local layers
    FEDPER,
    FEDBN,
    # Against forgetting
    DISTILL,
    REPLAY,
    # Aggregation
    EQUAL,
    GA,
    SWA,
]
METHODS = {method.name: method for method in _TABLE}
