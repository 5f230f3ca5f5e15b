"""Ready-made tools. They are built from the engine's public names alone, as yours would be."""

from turnwheel.toolkits.code import code_tool
from turnwheel.toolkits.search import tool_search
from turnwheel.toolkits.skill_folders import skills

__all__ = ["code_tool", "skills", "tool_search"]
