"""Experience replay (Chaudhry et al., 2019), from a class-balanced memory as in iCaRL (Rebuffi et al., 2017).

Samples that a board remembers, and no longer has among its data, train and validate beside the rest. That changes the
data and not the step, so its work is the agent's, in `fedge_agent.continual`.
"""

from fedge_core.job import Section
from fedge_core.job.continual import REPLAY as NAME
from fedge_learning.method import Method

REPLAY = Method(NAME, Section, beside_any=True)
