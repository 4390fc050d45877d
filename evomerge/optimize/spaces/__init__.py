"""The search spaces, which turn genes into merges."""

from evomerge.optimize.spaces.base import Space
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.spaces.parameters import ParameterSpace

SPACES: dict[str, type[Space]] = {"parameters": ParameterSpace, "data_flow": DataFlowSpace}
