"""Durable tool-calling agents: an explicit state machine that saves every transition."""

from turnwheel.errors import *
from turnwheel.records.model import *
from turnwheel.records.runs import *
from turnwheel.records.secrets import scrub
from turnwheel.records.storage import *
from turnwheel.records.values import MAX_VALUE_BYTES
