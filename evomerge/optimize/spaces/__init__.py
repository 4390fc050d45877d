"""The search spaces, which turn genes into merges."""

from evomerge.optimize.spaces.base import StageSpace
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.spaces.parameters import ParameterSpace

SPACES: dict[str, type[StageSpace]] = {"parameters": ParameterSpace, "data_flow": DataFlowSpace}
