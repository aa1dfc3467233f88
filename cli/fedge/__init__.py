"""Federated learning for edge boards. docs/python.md shows this API at work."""

from fedge.api import Fleet
from fedge.board import examine_board, run_agent
from fedge.inference import predict
from fedge.site import run_gateway
from fedge.starting import init
from fedge_agent.data.own import Reader
from fedge_coordinator.comparison.records import Comparison
from fedge_coordinator.records import Entry
from fedge_coordinator.releases.rollout_status import RolloutStatus
from fedge_coordinator.status import Status
from fedge_core.errors import FedgeError
from fedge_core.job import Job
from fedge_core.job_file import load_job, parse_job
from fedge_core.logs import JsonFormatter

__all__ = [
    "Comparison",
    "Entry",
    "FedgeError",
    "Fleet",
    "Job",
    "JsonFormatter",
    "Reader",
    "RolloutStatus",
    "Status",
    "examine_board",
    "init",
    "load_job",
    "parse_job",
    "predict",
    "run_agent",
    "run_gateway",
]
